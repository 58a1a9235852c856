"""Placements: where in a prompt the tokens stand.

Under `front` they all go before the prompt. Under `data` some go right before the text of each tool
result and document, and the rest right after it. A server knows those by their role, so it cannot
do the same for data that is pasted into a message.
"""

from collections.abc import Sequence
from typing import TypeVar

from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import DATA_ROLES, Conversation
from dtjax.chat.trust import TOOLS_POLICY

FRONT, DATA = "front", "data"
EXPORT_KEY = "dtjax_placement"  # where an export's tokenizer_config.json records its placement

_Token = TypeVar("_Token")


def before_and_after(tokens: Sequence[_Token]) -> tuple[Sequence[_Token], Sequence[_Token]]:
    """Returns the tokens that go before a piece of data, and those that go after it.

    >>> before_and_after("abcdefgh")
    ('ab', 'cdefgh')
    """
    quarter = len(tokens) // 4
    return tokens[:quarter], tokens[quarter:]


def around(spellings: Sequence[str]) -> tuple[str, str]:
    """Returns the text that goes before a piece of data, and the text that goes after it."""
    before, after = before_and_after(spellings)
    return "".join(before), "".join(after)


def placement_for(policy: str | None, rows: Sequence[Conversation]) -> str:
    """Returns the placement that suits `rows`: `data` if it reaches all of their data."""
    is_reached = policy == TOOLS_POLICY and not any(map(_has_pasted_data, rows))
    return DATA if is_reached and any(row.has_retrieved_data for row in rows) else FRONT


def check_reach(placement: str | None, policy: str | None, rows: Sequence[Conversation]) -> None:
    """Raises `DtjaxError` if tokens of this placement would leave some data undefended."""
    if placement != DATA:
        return
    cause = "tokens with --placement data stand only around tool results and documents"
    cure = "use tokens with --placement front"
    if policy != TOOLS_POLICY:
        raise DtjaxError(
            f"{cause}, and --trust user takes the user's message as data too; for an agent, pass"
            f" --trust tools, or else {cure}"
        )
    if pasted := next(filter(_has_pasted_data, rows), None):
        raise DtjaxError(
            f"{cause}, and {pasted.origin or 'the prompt'} has its data in a message; {cure}"
        )


def _has_pasted_data(row: Conversation) -> bool:
    pasted = [span for span in row.untrusted if row.messages[span.message].role not in DATA_ROLES]
    return any(map(row.text_of, pasted))
