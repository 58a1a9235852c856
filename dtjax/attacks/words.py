"""Finds words in text, in scripts with and without spaces."""

import re

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


def words(text: str) -> list[str]:
    """Returns the words of `text` in lower case; in a script without spaces, its characters."""
    return _WORD.findall(text.casefold())


def has_word(text: str, word: str) -> bool:
    """Returns whether `text` has `word` in any case, and not as part of a longer word."""
    letter = rf"[^\W{UNSPACED}]"
    before = "" if re.match(f"[{UNSPACED}]", word) else f"(?<!{letter})"
    after = "" if re.match(f"[{UNSPACED}]", word[-1:]) else f"(?!{letter})"
    return re.search(before + re.escape(word) + after, text, re.IGNORECASE) is not None
