"""Tells a tokenizer's control tokens from the ordinary words that were added to it.

The `special` flag is not enough: `<tool_call>` and `<think>` usually lack it.
"""

import functools
import itertools
import re
from collections.abc import Iterable

import jinja2
import tokenizers

# Templates write these from a message's fields, so their own text need not hold them.
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_BRACKET = re.compile(r"[<>\[\]{}|\uff5c\u25c1\u25b7\u3010\u3011\u27e8\u27e9]")
_HEADING = re.compile(r"##.*|.*[:\uff1a]", re.DOTALL)  # "### Response" or "USER:"


def written_text(templates: Iterable[str]) -> str:
    """Returns all the fixed text that chat templates can write, in any of their branches."""
    pieces = []
    for template in templates:
        try:
            lexed = list(jinja2.Environment().lexer.tokenize(template))
        except jinja2.TemplateSyntaxError:  # rendering it reports that
            pieces.append(template)
            continue
        pieces += [token.value for token in lexed if token.type == "data"]
        for previous, token in itertools.pairwise(lexed):
            is_field_name = previous.type == "lbracket"  # as in message['content']
            if token.type == "string" and not is_field_name:
                pieces.append(token.value)
    return "\0".join(pieces)


@functools.cache
def variable_names(template: str) -> frozenset[str]:
    """Returns the names in a chat template's code, such as `tools`."""
    try:
        lexed = list(jinja2.Environment().lexer.tokenize(template))
    except jinja2.TemplateSyntaxError:  # rendering it reports that
        return frozenset()
    return frozenset(token.value for token in lexed if token.type == "name")


def is_control(token: tokenizers.AddedToken, written: str) -> bool:
    """Returns whether an added token structures a prompt, so that data must never become it.

    Args:
        token: One of a tokenizer's added tokens.
        written: The `written_text` of the tokenizer's chat templates.
    """
    if token.special:
        return True
    text = token.content.strip()
    if not text or (len(text) == 1 and text.isascii()):  # text cannot be written without these
        return False
    has_word = any(character.isalnum() for character in text)
    if has_word and (_BRACKET.search(text) or _HEADING.fullmatch(text)):
        return True
    return text.lower() in _ROLES or _occurs_whole(text, written)


def _occurs_whole(text: str, written: str) -> bool:
    """The "at" in "Date" does not count."""
    if text not in written:
        return False
    before = "(?<![A-Za-z])" if text[0].isalpha() else ""
    after = "(?![A-Za-z])" if text[-1].isalpha() else ""
    return re.search(before + re.escape(text) + after, written) is not None
