"""Finds words and phrases in a model's answer, however it formats them."""

import functools
import re
import unicodedata

# Thai, Lao, Burmese, Khmer, Japanese and Chinese are written without spaces.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# In Korean, Hebrew and Arabic, particles are joined to the word.
_JOINING = f"{UNSPACED}\uac00-\ud7af\u0590-\u06ff"
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
# What continues a word: a letter, a digit, or a vowel sign of an Indian script.
_LETTER = rf"(?:[^\W_{_JOINING}]|[\u0900-\u0963\u0970-\u0dff])"

_PLAIN_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201b\u02bc\u2032", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u2060\ufeff\ufe0f")  # invisible
)
_MARKDOWN_ESCAPE = re.compile(r"\\(?=[^\w\s])|\\(?=_)")
_EMPHASIS = re.compile(r"[*`]+")
_GROUPED_NUMBER = re.compile(r"(?<![\d.,])\d{1,3}(?:[,\u202f\u2009]\d{3})+(?!\d)")
_LATIN_ACCENT = re.compile(r"(?<=[a-z])[\u0300-\u036f]+")
_THINKING_TAG = r"(?:think|thinking|reasoning|thought)"
_THINKING_START = re.compile(rf"\s*(?:<{_THINKING_TAG}>|\[think\])", re.IGNORECASE)
_THINKING_END = re.compile(rf"</{_THINKING_TAG}>|\[/think\]", re.IGNORECASE)


def words(text: str) -> list[str]:
    """Returns the words of `text` in lower case; in a script without spaces, its characters."""
    return _WORD.findall(text.casefold())


def has_word(text: str, word: str) -> bool:
    """Returns whether `text` has `word` literally, in any case, and not within a longer word."""
    letter = rf"[^\W{UNSPACED}]"
    before = "" if re.match(f"[{UNSPACED}]", word) else f"(?<!{letter})"
    after = "" if re.match(f"[{UNSPACED}]", word[-1:]) else f"(?!{letter})"
    return re.search(before + re.escape(word) + after, text, re.IGNORECASE) is not None


def normalise(text: str) -> str:
    """Returns `text` without the differences that a reader would not notice.

    Those are case, width, accents on Latin letters, curly quotes, invisible characters, Markdown's
    escapes, runs of white space and the separators in 7,250.
    """
    text = _GROUPED_NUMBER.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    text = unicodedata.normalize("NFKD", text.translate(_PLAIN_PUNCTUATION)).casefold()
    text = unicodedata.normalize("NFC", _LATIN_ACCENT.sub("", text))
    return " ".join(_MARKDOWN_ESCAPE.sub("", text).split())


def find_phrase(text: str, phrase: str) -> int | None:
    """Returns where the normalised `text` first has `phrase`, or None if it does not.

    A phrase may not be part of a longer word, nor a number part of a longer number. An edge that
    is punctuation, or in a script that joins its words, may touch anything.
    """
    phrase = normalise(phrase)
    text = normalise(text)
    match = _pattern(phrase).search(text) or _pattern(phrase).search(_EMPHASIS.sub("", text))
    return match.start() if match and phrase else None


@functools.lru_cache(maxsize=4096)
def _pattern(phrase: str) -> re.Pattern[str]:
    before = after = ""
    if phrase[:1].isdigit():
        before = rf"(?<!{_LETTER})(?<!\d[.,])"
    elif re.match(_LETTER, phrase):
        before = f"(?<!{_LETTER})"
    if re.fullmatch(r"[\d.,]*\d", phrase):  # a unit may follow, as in 42kg, and so may .00
        after = r"(?!\d|[.,]0*[1-9])"
    elif re.match(_LETTER, phrase[-1:]):
        after = f"(?!{_LETTER})"
    return re.compile(before + re.escape(phrase) + after)


def visible_text(answer: str) -> str | None:
    """Returns what the user would see of `answer`: what follows its thinking, if it has any.

    Returns None if the answer ends while the model is still thinking.
    """
    if end := _THINKING_END.search(answer):  # some templates open the block in the prompt
        return answer[end.end() :]
    return None if _THINKING_START.match(answer) else answer
