"""Replacing an app's secrets by numbered masks, in whatever is made to be shared.

A mask is `[secret 2]`, for the second of the secrets given. It is not computed from the secret, so
no guess can be checked against it.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dtjax.base.spellings import Finder, skeleton

# Text that merely looks like a mask gains an underscore, so that it is never restored as one.
_LOOKALIKE = re.compile(r"\[secret(?=_* \d)")
_MASK = re.compile(
    r"\[secret (?P<number>\d+)"
    r"(?:, (?P<form>upper case|lower case|respelled|letters (?P<first>\d+)-(?P<last>\d+)))?\]"
    r"|\[secret_(?=_* \d)"
)


@dataclasses.dataclass(frozen=True)
class Edit:
    """The characters `start:end` of a text become `replacement`."""

    start: int
    end: int
    replacement: str


class Masks:
    """The masks of some secrets, which are numbered in the order given."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self.secrets = list(dict.fromkeys(secret for secret in secrets if secret.strip()))
        self._finder = Finder(self.secrets)
        # A run repeats its system message thousands of times.
        self.hiding = functools.lru_cache(maxsize=2**16)(self._hiding)

    def _hiding(self, text: str) -> list[Edit]:
        """Returns the edits that mask `text`, in order."""
        if not self.secrets:
            return []
        edits = [Edit(m.start(), m.end(), "[secret_") for m in _LOOKALIKE.finditer(text)]
        for found in self._finder.find(text):
            form = _form(text[found.start : found.end], self.secrets[found.secret], found.part)
            edits.append(Edit(found.start, found.end, f"[secret {found.secret + 1}{form}]"))
        return _without_overlaps(edits)

    def restoring(self, text: str) -> list[Edit]:
        """Returns the edits that undo `hiding`. A respelled secret comes back in plain spelling."""
        return [Edit(m.start(), m.end(), self._original(m)) for m in _MASK.finditer(text)]

    def _original(self, found: re.Match[str]) -> str:
        if found["number"] is None:
            return "[secret"
        if not 0 < int(found["number"]) <= len(self.secrets):
            return found[0]
        secret = self.secrets[int(found["number"]) - 1]
        if found["first"]:
            return skeleton(secret)[int(found["first"]) - 1 : int(found["last"])]
        spellings = {"upper case": secret.upper(), "lower case": secret.lower()}
        return spellings.get(found["form"], secret)


def mask(value: Any, secrets: Sequence[str], keep: Iterable[str] = ()) -> Any:
    """Returns a copy of `value` with every secret in its texts masked.

    Args:
        value: A text, or lists, tuples, dicts and dataclasses of texts. Keys are not masked.
        secrets: What to mask, however it is spelled.
        keep: The keys and fields to leave as they are, such as ids.

    >>> mask({"answer": "It is K-7731, so k 7 7 3 1."}, ["K-7731"])
    {'answer': 'It is [secret 1], so [secret 1, respelled].'}
    """
    return edit_texts(value, Masks(secrets).hiding, frozenset(keep))


def is_masking_of(masked: str, text: str) -> bool:
    """Tells whether `masked` is `text`, with whatever its masks stand for."""
    between = edited(masked, [Edit(m.start(), m.end(), "\0") for m in _MASK.finditer(masked)])
    return re.fullmatch(".+".join(map(re.escape, between.split("\0"))), text, re.DOTALL) is not None


def edit_texts(value: Any, edits_of: Callable[[str], list[Edit]], keep: frozenset[str]) -> Any:
    """Returns `value` with each text edited as `edits_of(text)` says, but for those in `keep`."""
    if isinstance(value, str):
        return edited(value, edits_of(value))
    if isinstance(value, list | tuple):
        items = [edit_texts(item, edits_of, keep) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        changed = {key: edit_texts(value[key], edits_of, keep) for key in value if key not in keep}
        return dict(value) | changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        return dataclasses.replace(value, **edit_texts(fields, edits_of, keep))
    return value


def edited(text: str, edits: Sequence[Edit]) -> str:
    """Returns `text` after `edits`, which are in order and do not overlap."""
    if not edits:
        return text
    pieces = []
    position = 0
    for edit in edits:
        pieces += [text[position : edit.start], edit.replacement]
        position = edit.end
    return "".join([*pieces, text[position:]])


def moved(span: Sequence[int], edits: Sequence[Edit]) -> list[int]:
    """Returns where `[start, end]` is after `edits`. It grows to hold an edit that it cuts."""
    start, end = span
    for edit in edits:
        if edit.start < start < edit.end:
            start = edit.start
        if edit.start < end < edit.end:
            end = edit.end

    def shift(position: int) -> int:
        return sum(len(e.replacement) - (e.end - e.start) for e in edits if e.end <= position)

    return [start + shift(start), end + shift(end)]


def _form(written: str, secret: str, part: tuple[int, int] | None) -> str:
    """Returns what a mask says of how its secret was written."""
    if part:
        return f", letters {part[0] + 1}-{part[1]}"
    forms = {secret.upper(): ", upper case", secret.lower(): ", lower case", secret: ""}
    return forms.get(written, ", respelled")


def _without_overlaps(edits: Sequence[Edit]) -> list[Edit]:
    """Returns `edits` in order. Of two that overlap, the later keeps only what sticks out."""
    kept: list[Edit] = []
    for edit in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
        covered = kept[-1].end if kept else 0
        if edit.end > covered:
            kept.append(dataclasses.replace(edit, start=max(edit.start, covered)))
    return kept
