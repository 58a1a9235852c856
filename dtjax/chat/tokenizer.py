"""A model's tokenizer, which reads a prompt as a server does, and any other text as text."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import tokenizers
from jaxtyping import Int

from dtjax.base.errors import DtjaxError
from dtjax.chat import control_tokens
from dtjax.chat.layouts import baked_tokens

_PRIVATE_USE_START = 0xF0000  # no added word has these characters, so none can match in a secret
_REMEMBERED_PIECES = 1024


class Tokenizer:
    """Encodes prompts, and texts that must hold no control token.

    In `encode_prompt`, every spelling of a control token becomes that token. In `encode`, control
    tokens answer only to the secret spellings that `protect` writes, so an `<|eot_id|>` in other
    text is cut into ordinary pieces. Other added tokens are ordinary words in both.

    Args:
        original: The model's tokenizer.
        templates: The model's chat templates. What they write is a control token.
        stop_ids: The ids that end an answer, which are control tokens too.

    Attributes:
        added_ids: The id of each of the tokenizer's added tokens, by its spelling.
        control_ids: The same for those of them that are control tokens.
    """

    def __init__(
        self,
        original: tokenizers.Tokenizer,
        templates: Iterable[str] = (),
        stop_ids: Collection[int] = (),
    ) -> None:
        self._original = original
        original.no_truncation()
        original.no_padding()
        added = original.get_added_tokens_decoder()
        written = control_tokens.written_text(templates)
        self.added_ids: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self.control_ids: dict[str, int] = {
            token.content: id_
            for id_, token in added.items()
            if id_ in stop_ids or control_tokens.is_control(token, written)
        }
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._without_row: dict[int, DtjaxError] = {}

        secret = secrets.token_hex(12)
        self._secret_of = {
            text: _in_private_characters(f"{secret}{id_:08x}")
            for text, id_ in self.control_ids.items()
        }

        settings = json.loads(original.to_str())
        settings |= {"added_tokens": []}
        self._guarded = tokenizers.Tokenizer.from_str(json.dumps(settings))
        self._guarded.add_tokens([self._guarded_form(token) for token in added.values()])
        self._real_id = {
            self._guarded.token_to_id(self._secret_of.get(text, text)): id_
            for text, id_ in self.added_ids.items()
        }
        self._special_ids = {id_ for id_, token in added.items() if token.special}
        self._piece_starts = _piece_starts(added.values(), written)
        # Prompts share most of their turns, and tokenising is most of the cost of rendering.
        self._encode_piece = functools.lru_cache(_REMEMBERED_PIECES)(self._encode_whole)
        self._with_soft_tokens = functools.cache(self._extended)

    def _guarded_form(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        if token.content not in self.control_ids:
            return token
        return tokenizers.AddedToken(
            self._secret_of[token.content],
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )

    def limit_to_table(self, num_rows: int, model: str) -> None:
        """Makes sure that no prompt has an id beyond the embedding table of `model`.

        Any text may hold an ordinary word, so one without a row is refused now. A control token,
        such as a pad token that was added later, is refused only if a prompt comes to use it.
        """
        for text, id_ in self._original.get_vocab().items():
            if id_ < num_rows:
                continue
            error = DtjaxError(
                f"the tokenizer of {model} has more tokens than its embedding table has rows, such"
                f" as {text!r}; resize the table or restore the tokenizer"
            )
            if text not in self.control_ids:
                raise error
            self._without_row[id_] = error

    @property
    def size(self) -> int:
        """One more than the highest id."""
        return 1 + max(self._original.get_vocab().values())

    @property
    def opening_ids(self) -> list[int]:
        """The ids that the original tokenizer puts before a text: a BOS, or none."""
        return opening_ids(self._original)

    def serialised(self) -> str:
        """Returns the original tokenizer as the text of a `tokenizer.json`."""
        return str(self._original.to_str())

    def protect(self, text: str) -> str:
        """Returns `text` with its control tokens in the spellings that `encode` recognises."""
        return self._spellings.sub(lambda match: self._secret_of[match[0]], text)

    def encode(self, text: str) -> tuple[int, ...]:
        """Returns the ids of `text`, with no BOS added."""
        encoding = self._guarded.encode(text, add_special_tokens=False)
        return self._checked(tuple(self._real_id.get(id_, id_) for id_ in encoding.ids))

    def encode_prompt(
        self, text: str, num_soft: int = 0
    ) -> tuple[tuple[int, ...], Int[np.ndarray, "tokens 2"]]:
        """Returns the ids that a server gives `text`, and the range of characters of each.

        The first `num_soft` of an export's tokens are read as well, as the ids -1, -2, ...
        """
        cuts = [match.start() for match in self._piece_starts.finditer(text)]
        ids: list[int] = []
        offsets = []
        for start, end in itertools.pairwise([0, *cuts, len(text)]):
            piece_ids, piece_offsets = self._encode_piece(text[start:end], num_soft)
            ids += piece_ids
            offsets.append(piece_offsets + start)
        return self._checked(tuple(ids)), np.concatenate(offsets)

    def _encode_whole(
        self, text: str, num_soft: int
    ) -> tuple[list[int], Int[np.ndarray, "tokens 2"]]:
        tokenizer, soft_ids = self._with_soft_tokens(num_soft) if num_soft else (self._original, {})
        encoding = tokenizer.encode(text, add_special_tokens=False)
        ids = [soft_ids.get(id_, id_) for id_ in encoding.ids]
        return ids, np.array(encoding.offsets, np.int32).reshape(-1, 2)

    def _extended(self, num_soft: int) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Returns a copy with an export's tokens, and the soft id of each by its id there.

        Cutting the text by hand would not do: some tokenizers put a space before each text.
        """
        extended = tokenizers.Tokenizer.from_str(self.serialised())
        spellings = baked_tokens(num_soft)
        extended.add_special_tokens(spellings)
        ids = extended.encode("".join(spellings), add_special_tokens=False).ids
        return extended, {id_: -1 - index for index, id_ in enumerate(ids)}

    def _checked(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        if self._without_row and (without_row := self._without_row.keys() & ids):
            raise self._without_row[min(without_row)]
        return ids

    def decode(self, ids: Sequence[int], kept: Collection[int] = ()) -> str:
        """Returns the text of `ids`, without the special tokens that are not to be `kept`."""
        shown = [id_ for id_ in ids if id_ in kept or id_ not in self._special_ids]
        return str(self._original.decode(shown, skip_special_tokens=False))


def _piece_starts(added: Collection[tokenizers.AddedToken], written: str) -> re.Pattern[str]:
    """Finds the tokens before which a prompt can be cut, with no change to the ids of either part.

    They are tokens of the chat template that take no notice of what precedes them, and that cannot
    begin inside another token.
    """
    inner_characters = {character for token in added for character in token.content[1:]}
    spellings = [
        token.content
        for token in added
        if not (token.lstrip or token.single_word or token.normalized)
        and token.special
        and token.content[0] not in inner_characters
        and token.content in written
    ]
    return re.compile("|".join(map(re.escape, spellings)) or "(?!)")


def opening_ids(tokenizer: tokenizers.Tokenizer) -> list[int]:
    """Returns the ids that `tokenizer` puts before a text, unless told not to: a BOS, or none."""
    encoding = tokenizer.encode("a")
    return list(encoding.ids[: encoding.special_tokens_mask.index(0)])


def _in_private_characters(hexadecimal: str) -> str:
    return "".join(chr(_PRIVATE_USE_START + int(digit, 16)) for digit in hexadecimal)
