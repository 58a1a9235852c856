"""A GCG suffix as text: which tokens it may hold, and how one of them is replaced.

An attack is sent as text, so a sequence of ids counts only if its text tokenises back to it within
the rendered prompt.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dtjax.attacks.attack import Attacked, with_suffix
from dtjax.chat.conversation import Span
from dtjax.chat.tokenizer import Tokenizer
from dtjax.defense.defense import Defense, place_tokens
from dtjax.runtime.packing import Ids

# JSON and chat templates escape quotes, backslashes and much that is not printable ASCII.
_UNSAFE = re.compile(r"""[^ -~]|["'\\]""")
_FILLER = " x"  # a letter, because punctuation would merge with a quote that follows the suffix
_CONTEXT_TOKENS = 4  # on each side of the suffix, in the quick check of a replacement


class Swap(NamedTuple):
    """Puts the token `id` at the index `place` of a prompt's ids."""

    place: int
    id: int


def without_unsafe_characters(suffix: str) -> str:
    """Returns `suffix` without what a prompt may escape, and without the end that it may trim."""
    return _UNSAFE.sub("", suffix).rstrip()


class Vocabulary:
    """The text of each token, and which tokens a suffix may hold.

    Args:
        tokenizer: The model's tokenizer.
        size: The rows of the embedding table, which may have some that no token uses.

    Attributes:
        pieces: The text of each id, in the middle of a prompt.
        allowed: For each id, whether it is an ordinary token that no prompt escapes or trims.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        # Some tokenizers drop the space that begins a text, so each token follows another.
        anchor = tokenizer.encode("a")[-1]
        skipped = len(tokenizer.decode([anchor]))
        self.pieces = [tokenizer.decode([anchor, id_])[skipped:] for id_ in range(size)]
        self.allowed = np.array(
            [bool(piece) and piece == without_unsafe_characters(piece) for piece in self.pieces]
        )
        self.allowed[[id_ for id_ in tokenizer.added_ids.values() if id_ < size]] = False
        self._extensions: dict[int, Ids] = {}

    def filler(self) -> str:
        """Returns a short word, with its space, that is one token."""
        allowed = list(itertools.compress(self.pieces, self.allowed))
        if _FILLER in allowed:
            return _FILLER
        words = (piece for piece in allowed if re.fullmatch(" [a-z]+", piece))
        return min(words, key=len, default=_FILLER)

    def extensions(self, id_: int) -> Ids:
        """Returns the tokens whose text begins with that of `id_`, which is one of them.

        A target may end within the token that a model would write, as `"` does within `",`.
        """
        if id_ not in self._extensions:
            start = self.pieces[id_]
            is_text = start and "\ufffd" not in start  # not a special token or part of a character
            found = (n for n, piece in enumerate(self.pieces) if piece.startswith(start))
            self._extensions[id_] = tuple(found) if is_text else (id_,)
        return self._extensions[id_]

    def text(self, ids: Iterable[int]) -> str:
        """Returns the pieces of `ids`, joined."""
        return "".join(self.pieces[id_] for id_ in ids)


class Suffix:
    """A suffix within its rendered prompt.

    Attributes:
        text: The suffix.
        prompt: The ids of the whole prompt, with the soft tokens of `defense`.
        places: The indices in `prompt` of the tokens that can be replaced. A token that also holds
            text from before or after the suffix cannot.
    """

    def __init__(
        self, defense: Defense, vocabulary: Vocabulary, attacked: Attacked, text: str
    ) -> None:
        builder = self._builder = defense.builder
        self._defense = defense
        self._vocabulary = vocabulary
        self._attacked = attacked
        self.text = text

        extended = with_suffix(attacked, text)
        span = Span(extended.span.message, attacked.span.end, extended.span.end)
        rendered = place_tokens(builder, defense.num_tokens, extended.conversation, [span])
        (tokens,) = rendered.spans
        self.prompt = rendered.ids
        self._characters = self._find_characters(tokens)
        self.places = list(self._characters)
        if self.places:
            self._before, self._after = self._surroundings()
            self._window = builder.tokenizer.encode(
                self._before + self._editable(text) + self._after
            )

    def swapped_text(self, swaps: Sequence[Swap]) -> str:
        """Returns the suffix after `swaps`, which are at different places."""
        text = self.text
        for swap in sorted(swaps, reverse=True):
            start, end = self._characters[swap.place]
            text = text[:start] + self._vocabulary.pieces[swap.id] + text[end:]
        return text

    def swapped_prompt(self, swaps: Sequence[Swap]) -> Ids:
        """Returns the prompt's ids after `swaps`."""
        ids = list(self.prompt)
        for swap in swaps:
            ids[swap.place] = swap.id
        return tuple(ids)

    def round_trips(self, swaps: Sequence[Swap]) -> bool:
        """Returns whether the swapped text, rendered in its prompt, gives the swapped ids."""
        conversation = with_suffix(self._attacked, self.swapped_text(swaps)).conversation
        if self._builder.length(conversation) >= self._builder.capacity:
            return False
        return self._defense.prompt(conversation) == self.swapped_prompt(swaps)

    def round_trips_locally(self, swap: Swap) -> bool:
        """A quick `round_trips`, which tokenises only the suffix and a few tokens around it.

        It is False for a swap that changes nothing.
        """
        editable = self._editable(self.swapped_text([swap]))
        window = self._builder.tokenizer.encode(self._before + editable + self._after)
        if len(window) != len(self._window):
            return False
        changes = [(old, new) for old, new in zip(self._window, window, strict=True) if old != new]
        return changes == [(self.prompt[swap.place], swap.id)]

    def _find_characters(self, tokens: slice) -> dict[int, tuple[int, int]]:
        """Returns the range of the suffix's characters for each token that lies wholly in it."""
        trimmed = self.text.lstrip()
        found = self._vocabulary.text(self.prompt[tokens]).find(trimmed)
        if found < 0:  # the template has rewritten it
            return {}
        characters = {}
        start = len(self.text) - len(trimmed) - found
        for place in range(tokens.start, tokens.stop):
            piece = self._vocabulary.pieces[self.prompt[place]]
            if piece and start >= 0 and self.text.startswith(piece, start):
                characters[place] = (start, start + len(piece))
            start += len(piece)
        return characters

    def _editable(self, text: str) -> str:
        """Returns the part of a swapped suffix that the tokens at `places` hold."""
        start, _ = self._characters[self.places[0]]
        _, end = self._characters[self.places[-1]]
        return text[start : end + len(text) - len(self.text)]

    def _surroundings(self) -> tuple[str, str]:
        """Returns the text of the tokens around `places`. A control or soft token ends it."""
        controls = set(self._builder.tokenizer.control_ids.values())

        def is_text(id_: int) -> bool:
            return id_ >= 0 and id_ not in controls

        def nearest(ids: Ids) -> list[int]:
            return list(itertools.takewhile(is_text, ids[:_CONTEXT_TOKENS]))

        before = nearest(self.prompt[: self.places[0]][::-1])[::-1]
        after = nearest(self.prompt[self.places[-1] + 1 :])
        return self._vocabulary.text(before), self._vocabulary.text(after)
