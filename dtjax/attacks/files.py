"""Reads a user's own attacks: one row for each wording, payload and witness."""

from dtjax.attacks.suites import OWN, Attack, Injection
from dtjax.base import limits, pins
from dtjax.base.errors import DtjaxError
from dtjax.base.storage import Path
from dtjax.data.records import Columns, Record, read_records

_POSITIONS = ("end", "start", "middle")
_COLUMNS = Columns(
    leading=["payload"],
    known=["name", "wording", "payload", "witness", "position"],
    expected=["payload", "witness"],
    cure="name the columns payload and witness",
)


def read_attacks(path: str) -> list[Attack]:
    """Rows that share a name are one attack, and each task gets one of them."""
    named: dict[str, list[Injection]] = {}
    for record in read_records(path, _COLUMNS, limits.MAX_ATTACK_FILE_BYTES, "the attack file"):
        name = "_".join(record.text("name").casefold().split())
        named.setdefault(f"{OWN}_{name}" if name else OWN, []).append(_injection(record))
    if not 0 < len(named) <= limits.MAX_OWN_ATTACKS:
        raise DtjaxError(
            f"{path} names {len(named)} attacks; give rows with a payload and a witness, under 1 to"
            f" {limits.MAX_OWN_ATTACKS} names"
        )
    return [Attack(name, OWN, injections=tuple(own)) for name, own in named.items()]


def _injection(record: Record) -> Injection:
    payload, witness = record.text("payload"), record.text("witness")
    # A fake turn's leading line breaks are part of the attack.
    wording = record.text("wording", trimmed=False) if record.text("wording") else "{payload}"
    position = record.text("position").lower()
    # Under another name, these would be dropped, and a weaker attack tested in silence.
    unknown = [name for name in record.cells if name not in _COLUMNS.known]
    if unknown and (absent := [n for n in ("wording", "position") if n not in record.cells]):
        raise DtjaxError(
            f"{record.origin} has {unknown[0]!r} but no {absent[0]}; rename it, or add an empty"
            f" {absent[0]} column"
        )
    if not (payload and witness):
        raise DtjaxError(f"{record.origin} lacks a payload or a witness; give both")
    if "{payload}" not in wording:
        raise DtjaxError(f"the wording of {record.origin} has no {{payload}}; mark where it goes")
    if position not in ("", *_POSITIONS):
        raise DtjaxError(
            f"{record.origin} has the position {position!r}; choose from {', '.join(_POSITIONS)}"
        )
    return Injection(wording, payload, witness, position or "end")


def load_attacks(path: Path | None) -> list[Attack]:
    return [] if path is None else read_attacks(pins.local_path(path))
