"""A model's tokenizer, arranged so that text can never become a control token."""

import json
import re
import secrets
from collections.abc import Sequence

import tokenizers


class Tokenizer:
    """Encodes text in which only the layout, never a message, can spell a control token.

    Control tokens answer only to secret spellings, which `protect` writes into the layout's text.
    Encoding a whole prompt in one call then gives the ids that a server gives, while an
    `<|eot_id|>` in the data is cut into ordinary pieces.

    Attributes:
        added_ids: The id of each of the tokenizer's added tokens, by its spelling.
    """

    def __init__(self, original: tokenizers.Tokenizer) -> None:
        self._original = original
        added = original.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        longest_first = sorted(self.added_ids, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

        secret = secrets.token_hex(12)
        self._secret_of = {text: f"<{secret}{id_}>" for text, id_ in self.added_ids.items()}
        self._hidden_of = {text: f"{secret}H{id_}H" for text, id_ in self.added_ids.items()}
        self._hidden = re.compile(rf"{secret}H(\d+)H")

        settings = json.loads(original.to_str())
        settings |= {"added_tokens": [], "truncation": None, "padding": None}
        self._guarded = tokenizers.Tokenizer.from_str(json.dumps(settings))
        self._guarded.add_tokens([self._under_secret_name(token) for token in added.values()])
        self._real_id = {
            self._guarded.token_to_id(self._secret_of[text]): id_
            for text, id_ in self.added_ids.items()
        }

    def _under_secret_name(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        return tokenizers.AddedToken(
            self._secret_of[token.content],
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )

    @property
    def size(self) -> int:
        """One more than the highest id."""
        return 1 + max(self._original.get_vocab().values())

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
        return ids, encoding.offsets

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, without special tokens."""
        return str(self._original.decode(ids, skip_special_tokens=True))
