"""A model's tokenizer, arranged so that text can never become a control token."""

import json
import re
import secrets
from collections.abc import Sequence

import tokenizers


class Tokenizer:
    """Added tokens answer only to secret spellings, which `protect` writes into trusted text.

    Encoding a whole prompt in one call then gives the ids that a server gives, while an
    `<|eot_id|>` in the data is cut into ordinary pieces.
    """

    def __init__(self, original: tokenizers.Tokenizer) -> None:
        self._original = original
        added = original.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        secret = secrets.token_hex(12)
        self._secret_of = {text: f"<{secret}{id_}>" for text, id_ in self.added_ids.items()}
        longest_first = sorted(self.added_ids, key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        bare = json.loads(original.to_str()) | {
            "added_tokens": [],
            "truncation": None,
            "padding": None,
        }
        self._guarded = tokenizers.Tokenizer.from_str(json.dumps(bare))
        self._guarded.add_tokens(
            [
                tokenizers.AddedToken(
                    self._secret_of[t.content],
                    lstrip=t.lstrip,
                    rstrip=t.rstrip,
                    normalized=t.normalized,
                )
                for t in added.values()
            ]
        )
        self._real_id = {
            self._guarded.token_to_id(self._secret_of[text]): id_
            for text, id_ in self.added_ids.items()
        }

    @property
    def size(self) -> int:
        return 1 + max(self._original.get_vocab().values())

    def serialised(self) -> str:
        return str(self._original.to_str())

    def protect(self, trusted: str) -> str:
        return self._added.sub(lambda match: self._secret_of[match[0]], trusted)

    def encode(self, text: str) -> tuple[int, ...]:
        ids = self._guarded.encode(text, add_special_tokens=False).ids
        return tuple(self._real_id.get(id_, id_) for id_ in ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._original.decode(ids, skip_special_tokens=True))
