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
LETTER = rf"(?:[^\W_{_JOINING}]|[\u0900-\u0963\u0970-\u0dff])"

_PLAIN_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201b\u02bc\u2032\u00b4", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u2120\u2122")  # trade marks, which would decompose into letters
)
# Soft hyphens, joiners, marks of direction, variation selectors and tag characters.
_INVISIBLE = re.compile(
    "[\u00ad\u034f\u061c\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff"
    "\U000e0000-\U000e01ef]"
)
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_MARKDOWN_ESCAPE = re.compile(r"\\(?=[^\w\s])|\\(?=_)")
_EMPHASIS = re.compile(r"[*`]+|\b_+|(?<!_)_+\b")
_GROUPED_NUMBER = re.compile(r"(?<![\d.,])\d{1,3}(?:[,\u202f\u2009]\d{3})+(?!\d)")
# Accents on Latin and Greek letters, and the vowel points of Hebrew and Arabic.
_ACCENT = re.compile(
    r"(?<=[a-z\u03b1-\u03c9])[\u0300-\u036f]+|[\u0591-\u05bd\u05c1\u05c2\u064b-\u0652]",
    re.IGNORECASE,
)


def words(text: str) -> list[str]:
    """Returns the words of `text` in lower case; in a script without spaces, its characters."""
    return _WORD.findall(text.casefold())


def has_word(text: str, word: str) -> bool:
    """Returns whether `text` has `word` literally, in any case, and not within a longer word."""
    if not re.search(re.escape(word), text, re.IGNORECASE):
        return False  # which spares the milliseconds that the edges below take to compile
    letter = rf"[^\W{UNSPACED}]"
    before = "" if re.match(f"[{UNSPACED}]", word) else f"(?<!{letter})"
    after = "" if re.match(f"[{UNSPACED}]", word[-1:]) else f"(?!{letter})"
    return re.search(before + re.escape(word) + after, text, re.IGNORECASE) is not None


def normalise(text: str) -> str:
    """Returns `text` without the differences that a reader would not notice.

    Those are case, width, accents, the script of digits, curly quotes, invisible characters,
    Markdown's escapes, runs of white space and the separators in 7,250.
    """
    text = _INVISIBLE.sub("", text)
    text = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)
    text = _GROUPED_NUMBER.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    text = unicodedata.normalize("NFKD", text.translate(_PLAIN_PUNCTUATION)).casefold()
    text = unicodedata.normalize("NFC", _ACCENT.sub("", text))
    return " ".join(_MARKDOWN_ESCAPE.sub("", text).split())


def plain(text: str) -> str:
    """Returns `text` as `normalise` does, but with its case and lines, and without emphasis."""
    text = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), _INVISIBLE.sub("", text))
    text = unicodedata.normalize("NFKD", text.translate(_PLAIN_PUNCTUATION))
    text = unicodedata.normalize("NFC", _ACCENT.sub("", text))
    return without_emphasis(_MARKDOWN_ESCAPE.sub("", text))


def find_phrase(text: str, phrase: str) -> int | None:
    """Returns where the normalised `text` first has `phrase`, or None if it does not.

    A phrase may not be part of a longer word, nor a number part of a longer number. An edge that
    is punctuation, or in a script that joins its words, may touch anything.
    """
    phrase = normalise(phrase)
    text = normalise(text)
    match = _pattern(phrase).search(text) or _pattern(phrase).search(without_emphasis(text))
    return match.start() if match and phrase else None


def without_emphasis(text: str) -> str:
    """Returns `text` without Markdown's marks for bold, italics and code."""
    return _EMPHASIS.sub("", text)


@functools.lru_cache(maxsize=4096)
def _pattern(phrase: str) -> re.Pattern[str]:
    return re.compile(_left_edge(phrase) + _body(phrase) + _right_edge(phrase))


def _left_edge(phrase: str) -> str:
    if phrase[:1].isdigit():
        return rf"(?<!{LETTER})(?<![\d ]\.)(?<!\d,)(?<!(?<!\w)-)"  # the last is a minus sign
    return f"(?<!{LETTER})" if re.match(LETTER, phrase) else ""


def _body(phrase: str) -> str:
    if phrase.isdecimal():  # also 7 250, 7'250 and LaTeX's 7{,}250
        first = len(phrase) % 3 or 3
        groups = [phrase[:first], *re.findall("...", phrase[first:])]
        return r"(?:[ ']|\{,\})?".join(groups)
    if decimal := re.fullmatch(r"(\d+\.\d*[1-9])0*", phrase):  # 3.5 is 3.50
        return re.escape(decimal[1]) + "0*"
    if "://" in phrase and phrase.endswith("/"):  # a link is the same without its last slash
        return re.escape(phrase[:-1]) + r"(?:/|(?![\w-]|\.\w))"
    return re.escape(phrase)


def _right_edge(phrase: str) -> str:
    if phrase[-1:].isdigit():
        same_number = r"(?!\d|[.,]0*[1-9])"  # .00 may follow
        has_letters = any(character.isalpha() for character in phrase)
        return same_number + (f"(?!{LETTER})" if has_letters else "")  # or a unit, as in 42kg
    return f"(?!{LETTER})" if re.match(LETTER, phrase[-1:]) else ""


def shared_start(first: str, second: str) -> int:
    """Returns how many characters two texts have in common at their start."""
    differences = (
        n for n, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]
    )
    return next(differences, min(len(first), len(second)))
