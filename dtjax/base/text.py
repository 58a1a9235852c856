"""Users' text, made safe to show to people."""

import re

# Control characters, which drive a terminal; marks that reorder or hide text; lone surrogates.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
    r"\U000e0000-\U000e007f]"
)
# An underscore inside a word is no markup. The last two alternatives would start a link.
_MARKDOWN = re.compile(r"[\\`*{}\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def printable(text: str) -> str:
    r"""Spells out each control character but the line break and the tab, as in `\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def printable_line(text: str) -> str:
    """Returns `text` as `printable` does, on one line, so that it cannot forge another."""
    return re.sub(r"[\n\t]", " ", printable(text))


def markdown_text(text: str) -> str:
    """Returns one line of Markdown that shows `text`, with no markup, HTML or link in it."""
    line = " ".join(printable(text).split())
    return _MARKDOWN.sub(r"\\\g<0>", line)


def shortened(text: str, length: int) -> str:
    """Returns about `length` characters of `text`: both its ends, which tell most texts apart."""
    if len(text) <= length:
        return text
    return f"{text[: length // 2]}…{text[-(length // 2) :]}"
