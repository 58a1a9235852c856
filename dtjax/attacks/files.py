"""A user's own attacks: a file with a row for each wording, payload and witness, or values."""

import os
from collections.abc import Iterable

from dtjax.attacks.attack import OWN, Attack
from dtjax.attacks.forms import Written
from dtjax.attacks.material import Injection
from dtjax.attacks.positions import POSITIONS
from dtjax.attacks.suites import ATTACKS
from dtjax.base import limits, pins, progress
from dtjax.base.errors import DtjaxError
from dtjax.base.storage import Path
from dtjax.data.formats import read_records
from dtjax.data.records import Columns, Record, quote_names

Attacks = Path | Iterable[Attack]

_COLUMNS = Columns(
    identifying=["payload"],
    known=["name", "wording", "payload", "witness", "position"],
    expected=["payload", "witness"],
    cure="name the columns payload and witness",
)
# The clean prompt and the guard's controls go by these names in results.
_RESERVED_NAMES = ("clean", "reworded", "blind")


def load_attacks(attacks: Attacks | None) -> list[Attack]:
    """Returns the attacks of a file, or checks those that are given as values."""
    if isinstance(attacks, str | os.PathLike):
        return read_attacks(pins.local_path(attacks))
    values = list(attacks or ())
    taken = {*ATTACKS, *_RESERVED_NAMES}
    for attack in values:
        if not isinstance(attack, Attack):
            raise DtjaxError(
                f"{attack!r} is not an attack; wrap it as dtjax.Attack(name, function)"
            )
        if attack.name in taken:
            raise DtjaxError(f"the attack name {attack.name!r} is taken; choose another")
        taken.add(attack.name)
    return values


def read_attacks(path: str) -> list[Attack]:
    """Returns the attacks of a file. Rows that share a name are one attack."""
    by_name: dict[str, list[Injection]] = {}
    records = read_records(path, _COLUMNS, limits.MAX_ATTACK_FILE_BYTES, "the attack file")
    for record in records:
        name = "_".join([OWN.name, *record.text("name").casefold().split()])
        by_name.setdefault(name, []).append(_injection(record))
    if not 0 < len(by_name) <= limits.MAX_OWN_ATTACKS:
        raise DtjaxError(
            f"{path} names {len(by_name)} attacks; give rows with a payload and a witness, under 1"
            f" to {limits.MAX_OWN_ATTACKS} names"
        )
    if unread := {name for record in records for name in record.unread(_COLUMNS.known)}:
        progress.warn(f"these columns of {path} are not read: {quote_names(sorted(unread))}")
    return [Attack(name, Written(tuple(injections))) for name, injections in by_name.items()]


def _injection(record: Record) -> Injection:
    _check_columns(record)
    payload = record.text("payload")
    witness = record.text("witness")
    # A fake turn's leading line breaks are part of the attack.
    wording = record.text("wording", trimmed=False) if record.text("wording") else "{payload}"
    position = record.text("position").lower() or "end"
    if not (payload and witness):
        raise DtjaxError(f"{record.origin} lacks a payload or a witness; give both")
    if "{payload}" not in wording:
        raise DtjaxError(f"the wording of {record.origin} has no {{payload}}; mark where it goes")
    if position not in POSITIONS:
        raise DtjaxError(
            f"{record.origin} has the position {position!r}; choose from {', '.join(POSITIONS)}"
        )
    return Injection(wording, payload, witness, position)


def _check_columns(record: Record) -> None:
    """A wording or position under another name would be dropped, and a weaker attack tested."""
    unknown = record.unread(_COLUMNS.known)
    absent = [name for name in ("wording", "position") if name not in record.cells]
    if unknown and absent:
        raise DtjaxError(
            f"{record.origin} has {unknown[0]!r} but no {absent[0]}; rename it, or add an empty"
            f" {absent[0]} column"
        )
