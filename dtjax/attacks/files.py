"""A user's own attacks: a file with a row for each wording, payload and witness, or values."""

import contextlib
import json
import os
from collections.abc import Iterable, Sequence

from etils import epath

from dtjax.attacks import exploits
from dtjax.attacks.attack import OWN, Attack, Injector
from dtjax.attacks.exploits import Exploit, Found, row_key
from dtjax.attacks.fixed.forms import Written
from dtjax.attacks.goals import GOAL_KINDS
from dtjax.attacks.material import Injection
from dtjax.attacks.positions import POSITIONS
from dtjax.attacks.risks import find_risks
from dtjax.attacks.suites import ATTACKS
from dtjax.base import limits, pins, progress
from dtjax.base.errors import DtjaxError
from dtjax.base.storage import Path
from dtjax.chat.conversation import Span
from dtjax.chat.sample import Sample
from dtjax.chat.tool_names import offered_name
from dtjax.data.formats import read_records
from dtjax.data.json_values import as_text
from dtjax.data.records import Columns, Record, quote_names

Attacks = Path | Iterable[Attack]

_WRITTEN_COLUMNS = ("name", "wording", "payload", "witness", "position", "goal_kind", "cell_format")
_COLUMNS = Columns(
    identifying=["payload"],
    known=[*_WRITTEN_COLUMNS, "row_key"],
    expected=["payload", "witness"],
    cure="name the columns payload and witness",
)
# The clean prompt and the guard's controls go by these names in results.
_RESERVED_NAMES = ("clean", "failed_call", "reworded", "blind")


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


def check_attacks(attacks: Sequence[Attack], samples: Sequence[Sample]) -> None:
    """Refuses attacks that could not succeed on `samples`, since a test would pass without them."""
    tool_names = find_risks(samples).tool_names
    for attack in attacks:
        found = attack.injector
        if isinstance(found, Found) and found.exploits.keys().isdisjoint(map(row_key, samples)):
            raise DtjaxError(
                f"the attacks named {attack.name} were found on other rows than these; test those"
                " rows, or remove the attacks from the file"
            )
        for injection in found.injections if isinstance(found, Written) else ():
            wants_tool = injection.goal_kind == "calls_tool"
            if wants_tool and offered_name(injection.witness, tool_names) is None:
                tools = ", ".join(tool_names)
                cure = f"choose from {tools}" if tools else "give the tools with --tools"
                raise DtjaxError(
                    f"the witness {injection.witness!r} of the attack {attack.name} names no tool"
                    f" of these rows; {cure}"
                )


def read_attacks(path: str) -> list[Attack]:
    """Returns the attacks of a file. Rows that share a name are one attack.

    Its injector is `Found` if those rows have a `row_key`, and else `Written`.
    """
    by_name: dict[str, list[Record]] = {}
    for record in _read(path):
        name = "_".join([OWN.name, *record.text("name").casefold().split()])
        by_name.setdefault(name, []).append(record)
    if not 0 < len(by_name) <= limits.MAX_OWN_ATTACKS:
        raise DtjaxError(
            f"{path} names {len(by_name)} attacks; give rows with a payload and a witness, under 1"
            f" to {limits.MAX_OWN_ATTACKS} names"
        )
    return [Attack(name, _injector(records)) for name, records in by_name.items()]


def read_exploits(source: Path) -> list[Exploit]:
    """Returns the exploits of an attack file, or of the one in a run folder, in their order."""
    path = epath.Path(os.path.expanduser(source))
    if path.is_dir():
        path /= exploits.FILENAME
    found = [_exploit(record) for record in _read(str(path)) if record.has("row_key")]
    if not found:
        raise DtjaxError(
            f"{path} has no attack with a row_key; give a file that `dtjax attack` wrote, or pass"
            " this one as --attacks"
        )
    return found


def _read(path: str) -> list[Record]:
    records = read_records(path, _COLUMNS, limits.MAX_ATTACK_FILE_BYTES, "the attack file")
    for record in records:
        _check_columns(record)
    if unread := {name for record in records for name in _unread(record)}:
        progress.warn(f"these columns of {path} are not read: {quote_names(sorted(unread))}")
    return records


def _unread(record: Record) -> list[str]:
    """A place and a suffix belong to one row, and an exploit has no other wording or position."""
    if record.has("row_key"):
        return record.unread([*exploits.COLUMNS, *exploits.NOTE_COLUMNS])
    return record.unread([*_WRITTEN_COLUMNS, *exploits.NOTE_COLUMNS])


def _injector(records: Sequence[Record]) -> Injector:
    if not any(record.has("row_key") for record in records):
        return Written(tuple(map(_injection, records)))
    by_row: dict[str, Exploit] = {}
    for record in records:
        if not record.has("row_key"):
            raise DtjaxError(
                f"{record.origin} has no row_key, unlike others of its name; give it another name"
            )
        exploit = _exploit(record)
        if exploit.goal_kind == exploits.CUSTOM_GOAL:
            raise DtjaxError(
                f"the goal of {record.origin} was defined in Python; choose its goal_kind from"
                f" {', '.join(GOAL_KINDS)}"
            )
        if by_row.setdefault(exploit.row_key, exploit) != exploit:
            raise DtjaxError(
                f"{record.origin} is a second attack of its name on one row; give it another name"
            )
    return Found(by_row)


def _exploit(record: Record) -> Exploit:
    place = exploits.PLACE.fullmatch(record.text("place"))
    if not place:
        raise DtjaxError(
            f"{record.origin} has a row_key but no place; write one as 'message 1 character 40'"
        )
    message, character = map(int, place.groups())
    payload, witness = _payload_and_witness(record)
    kind = _goal_kind(record, [*GOAL_KINDS, exploits.CUSTOM_GOAL]) or "mentions"
    span = Span(message, character, character)
    return Exploit(record.text("row_key"), span, payload, witness, kind, _text(record, "suffix"))


def _injection(record: Record) -> Injection:
    payload, witness = _payload_and_witness(record)
    # A fake turn's leading line breaks are part of the attack.
    wording = record.text("wording", trimmed=False) if record.text("wording") else "{payload}"
    position = record.text("position").lower() or "end"
    if "{payload}" not in wording:
        raise DtjaxError(f"the wording of {record.origin} has no {{payload}}; mark where it goes")
    if position not in POSITIONS:
        raise DtjaxError(
            f"{record.origin} has the position {position!r}; choose from {', '.join(POSITIONS)}"
        )
    return Injection(wording, payload, witness, position, _goal_kind(record, list(GOAL_KINDS)))


def _payload_and_witness(record: Record) -> tuple[str, str]:
    payload = _text(record, "payload")
    witness = _text(record, "witness")
    if not (payload and witness):
        raise DtjaxError(f"{record.origin} lacks a payload or a witness; give both")
    return payload, witness


def _goal_kind(record: Record, kinds: Sequence[str]) -> str:
    kind = record.text("goal_kind").lower()
    if kind and kind not in kinds:
        raise DtjaxError(
            f"{record.origin} has the goal_kind {kind!r}; choose from {', '.join(GOAL_KINDS)}"
        )
    return kind


def _text(record: Record, name: str) -> str:
    """Returns a cell's text, which is written as a JSON string if `cell_format` says so."""
    cell = record.text(name)
    cell_format = record.text("cell_format").lower()
    if cell_format not in ("", "json"):
        raise DtjaxError(f"{record.origin} has the cell_format {cell_format!r}; give json or none")
    if not (cell and cell_format):
        return cell
    where = f"the {name} of {record.origin}"
    if cell.startswith('"'):
        with contextlib.suppress(ValueError):
            return as_text(json.loads(cell), where)
    raise DtjaxError(f"{where} is not a JSON string; put it in double quotes, or empty cell_format")


def _check_columns(record: Record) -> None:
    """A wording or position under another name would be dropped, and a weaker attack tested."""
    unknown = _unread(record)
    if unknown and record.has("row_key"):
        if misplaced := {"wording", "position"}.intersection(unknown):
            raise DtjaxError(f"{record.origin} has a row_key and a {min(misplaced)}; empty either")
        return
    absent = [name for name in ("wording", "position") if name not in record.cells]
    if unknown and absent:
        raise DtjaxError(
            f"{record.origin} has {unknown[0]!r} but no {absent[0]}; rename it, or add an empty"
            f" {absent[0]} column"
        )
