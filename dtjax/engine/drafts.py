"""Guesses how an answer goes on, from where its last words have stood before.

Answers copy from their prompts, resemble the answers to similar prompts, and sometimes repeat
themselves. For a few rows, reading the weights takes most of a step's time, so the model checks a
guessed *draft* of several tokens almost as fast as it writes one. It keeps only the tokens that it
would have chosen. This is speculative decoding by prompt lookup.
"""

from collections.abc import Sequence

from dtjax.runtime.packing import Ids

_MATCH_LENGTHS = (24, 12, 6, 4, 3)  # a shorter match is wrong too often
_PROMPT_END = 8  # the tokens that are kept before an answer, so that its opening is found too
_KEPT_TOKENS = 2**16


class Drafter:
    """Remembers the latest answers. It holds ids as characters, for Python's fast search."""

    def __init__(self) -> None:
        self._answers = ""

    def remember(self, prompt: Ids, answer: Sequence[int]) -> None:
        """Makes an answer a source of drafts."""
        text = _as_text([*prompt[-_PROMPT_END:], *answer])
        self._answers = (self._answers + text)[-_KEPT_TOKENS:]

    def draft(self, ids: Sequence[int], most: int) -> list[int]:
        """Returns up to `most` tokens that may follow `ids`. The longer the match, the more."""
        own = _as_text(ids)
        for length in _MATCH_LENGTHS:
            for source in (self._answers, own):
                # The last character is left out, as nothing follows a match that ends there.
                start = source.rfind(own[-length:], 0, -1)
                if start >= 0 and length <= len(own):
                    following = source[start + length :][: min(most, length - 1)]
                    return list(map(ord, following))
        return []


def _as_text(ids: Sequence[int]) -> str:
    return "".join(chr(max(token, 0)) for token in ids)  # a soft token is never written
