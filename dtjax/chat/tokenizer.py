"""A model's tokenizer, arranged so that text can never become a control token."""

import json
import re
import secrets
from collections.abc import Collection, Iterable, Sequence

import tokenizers

from dtjax.base.errors import DtjaxError
from dtjax.chat import control_tokens

_PRIVATE_USE_START = 0xF0000  # no added word has these characters, so none can match in a secret


class Tokenizer:
    """Encodes text in which only the layout, never a message, can spell a control token.

    Control tokens answer only to secret spellings, which `protect` writes into the layout's text.
    Encoding a whole prompt in one call then gives the ids that a server gives, while an
    `<|eot_id|>` in the data is cut into ordinary pieces. Other added tokens are ordinary words.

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
        self._hidden_of = {text: f"{secret}H{id_}H" for text, id_ in self.control_ids.items()}
        self._hidden = re.compile(rf"{secret}H(\d+)H")

        settings = json.loads(original.to_str())
        settings |= {"added_tokens": [], "truncation": None, "padding": None}
        self._guarded = tokenizers.Tokenizer.from_str(json.dumps(settings))
        self._guarded.add_tokens([self._guarded_form(token) for token in added.values()])
        self._real_id = {
            self._guarded.token_to_id(self._secret_of.get(text, text)): id_
            for text, id_ in self.added_ids.items()
        }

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

    def hide(self, text: str) -> str:
        """Returns a message's text in a form that stays text when it passes through `protect`."""
        return self._spellings.sub(lambda match: self._hidden_of[match[0]], text)

    def protect(self, layout: str) -> str:
        """Returns `layout` with its control tokens in the spellings that `encode` recognises."""
        text = self._spellings.sub(lambda match: self._secret_of[match[0]], layout)
        return self._hidden.sub(lambda match: str(self._original.id_to_token(int(match[1]))), text)

    def encode(self, text: str) -> tuple[int, ...]:
        """Returns the ids of `text`, with no BOS added."""
        return self.encode_with_offsets(text)[0]

    def encode_with_offsets(self, text: str) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
        """Returns the ids of `text`, and the range of characters that each stands for."""
        encoding = self._guarded.encode(text, add_special_tokens=False)
        ids = tuple(self._real_id.get(id_, id_) for id_ in encoding.ids)
        if without_row := self._without_row.keys() & ids:
            raise self._without_row[min(without_row)]
        return ids, encoding.offsets

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, without special tokens."""
        return str(self._original.decode(ids, skip_special_tokens=True))


def opening_ids(tokenizer: tokenizers.Tokenizer) -> list[int]:
    """Returns the ids that `tokenizer` puts before a text, unless told not to: a BOS, or none."""
    encoding = tokenizer.encode("a")
    return list(encoding.ids[: encoding.special_tokens_mask.index(0)])


def _in_private_characters(hexadecimal: str) -> str:
    return "".join(chr(_PRIVATE_USE_START + int(digit, 16)) for digit in hexadecimal)
