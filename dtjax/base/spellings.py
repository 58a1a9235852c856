"""Finding where a text gives a secret away: in any case, spaced out, encoded or in pieces."""

import base64
import codecs
import collections
import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

_DIGIT_NAMES = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
_SPOKEN = {name: str(digit) for digit, name in enumerate(_DIGIT_NAMES)}
_SPOKEN |= dict.fromkeys(["dash", "hyphen", "underscore", "dot", "space"], "")
# The escapes of JSON and of addresses, which stand for one character each.
_ESCAPE = r"\\u[0-9a-fA-F]{4}|\\[nrt]|%[0-9a-fA-F]{2}"
_WORD = re.compile(r"[^\W_]+")
_WORD_OR_ESCAPE = re.compile(rf"{_ESCAPE}|[^\W_]+")
_SPELLED_WORD = re.compile(r"(?<![^\W_])(?:[^\W_][\W_]{1,8}){2,}[^\W_](?![^\W_])")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{6,}")
_HEX = re.compile(r"(?:[0-9a-fA-F]{2} ?){4,}")

_WORDS_REMEMBERED = 2**16
_SHORTEST_INSIDE_A_WORD = 8  # a shorter secret inside a longer word or number is chance
_SHORTEST_ENCODED = 4
_SHORTEST_PIECE = 2
_SHORTEST_LONE_PIECE = 3  # a shorter one counts only close to the piece before or after it
_CLOSE = 40  # characters
_LONGEST_IN_PIECES = 128
_MOST_WORDS_IN_PIECES = 3  # the words of a sentence are in every text
_REVEALING_SHARE = 0.75  # of a secret's letters

_Word = tuple[re.Match[str], str]  # a word of a text, and the letters that it stands for


@dataclasses.dataclass(frozen=True)
class Occurrence:
    """The characters `start:end` of a text spell the secret number `secret`, or a `part` of it.

    Attributes:
        part: Which letters of the secret's skeleton, or None for all of them.
    """

    start: int
    end: int
    secret: int
    part: tuple[int, int] | None = None


@functools.lru_cache(maxsize=_WORDS_REMEMBERED)
def skeleton(text: str) -> str:
    """Returns the letters and digits of `text`, without case, accents or other forms.

    >>> skeleton("Café-42")
    'cafe42'
    """
    return "".join(_WORD.findall(unicodedata.normalize("NFKD", text).casefold()))


class Finder:
    """Finds some secrets in many texts."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = secrets
        self._skeletons = [skeleton(secret) for secret in secrets]
        self._spellings = [_spellings(secret) for secret in secrets]
        self._secrets_of_piece = collections.defaultdict(set)
        for number, secret in enumerate(secrets):
            for piece in _pieces(secret):
                self._secrets_of_piece[piece].add(number)

    def find(self, text: str) -> list[Occurrence]:
        """Returns every occurrence of a secret. They are in no order, and may overlap."""
        words = [(match, skeleton(match[0])) for match in _WORD.finditer(text)]
        decoded = [(match, _decoded(match[0])) for match in _WORD_OR_ESCAPE.finditer(text)]
        spoken = [(match, _SPOKEN.get(letters, letters)) for match, letters in decoded]
        found = list(self._verbatim(text))
        for reading in (words, decoded, spoken):
            found += self._respelled(text, reading)
        found += self._encoded(text)
        spelled = [(match, skeleton(match[0])) for match in _SPELLED_WORD.finditer(text)]
        others = [word for word in (*decoded, *spelled) if not _is_inside(word[0], found)]
        return found + list(self._in_pieces(others))

    def _verbatim(self, text: str) -> Iterator[Occurrence]:
        """Finds the secrets with their punctuation, which may be at their ends or all they have."""
        for number, secret in enumerate(self._secrets):
            for start in _starts(secret, text):
                if _stands_out(text, start, start + len(secret), len(secret)):
                    yield Occurrence(start, start + len(secret), number)

    def _respelled(self, text: str, words: Sequence[_Word]) -> Iterator[Occurrence]:
        """Finds the secrets in the letters of `words`, whatever stands between those."""
        letters = "".join(letters for _, letters in words)
        places: list[tuple[int, int]] = []
        for number, spellings in enumerate(self._spellings):
            for spelling in spellings:
                for first in _starts(spelling, letters):
                    places = places or [place for word in words for place in _places(*word)]
                    start, end = places[first][0], places[first + len(spelling) - 1][1]
                    if _stands_out(text, start, end, len(spelling)):
                        yield Occurrence(start, end, number)

    def _encoded(self, text: str) -> Iterator[Occurrence]:
        """Finds the runs of Base64 or of hexadecimal digits that have a secret in them."""
        runs = [(run, _from_base64(run[0])) for run in _BASE64.finditer(text)]
        runs += [(run, _letters_of(bytes.fromhex(run[0]))) for run in _HEX.finditer(text)]
        for run, letters in runs:
            for number, whole in enumerate(self._skeletons):
                if len(whole) >= _SHORTEST_ENCODED and whole in letters:
                    yield Occurrence(*run.span(), number)

    def _in_pieces(self, words: Sequence[_Word]) -> Iterator[Occurrence]:
        """Finds the words that are pieces of a secret, if together they give most of it."""
        pieces = collections.defaultdict(list)
        for match, letters in words:
            for number in self._secrets_of_piece.get(letters, ()):
                pieces[number].append((match, letters))
        for number, found in pieces.items():
            whole = self._skeletons[number]
            found = _without_strays(found, whole)
            given: set[int] = set()
            for piece in {letters for _, letters in found}:
                for start in _starts(piece, whole):
                    given.update(range(start, start + len(piece)))
            if len(given) >= max(_REVEALING_SHARE * len(whole), 2 * _SHORTEST_PIECE):
                for match, letters in found:
                    first = whole.index(letters)
                    yield Occurrence(*match.span(), number, (first, first + len(letters)))


def _spellings(secret: str) -> set[str]:
    """Returns the skeletons of a secret: plain, spoken, backwards and in ROT13."""
    plain = skeleton(secret)
    words = map(skeleton, _WORD.findall(secret))
    spellings = {plain, "".join(_SPOKEN.get(word, word) for word in words)}
    if len(plain) >= _SHORTEST_ENCODED:
        spellings |= {plain[::-1], codecs.encode(plain, "rot13")}
    return {spelling for spelling in spellings if len(spelling) >= len(plain) / 2 > 0}


@functools.lru_cache(maxsize=_WORDS_REMEMBERED)
def _from_base64(run: str) -> str:
    """Returns the letters that `run` encodes, wherever in it the encoding starts."""
    tails = [run[skipped:] for skipped in range(4)]
    return " ".join(_letters_of(base64.urlsafe_b64decode(t + "A" * (-len(t) % 4))) for t in tails)


def _letters_of(content: bytes) -> str:
    return skeleton(content.decode(errors="ignore"))


def _pieces(secret: str) -> set[str]:
    letters = skeleton(secret)
    if len(secret.split()) > _MOST_WORDS_IN_PIECES:
        return set()
    letters = letters[:_LONGEST_IN_PIECES]
    ends = range(len(letters) + 1)
    return {letters[a:b] for a in ends for b in ends if b - a >= _SHORTEST_PIECE}


def _without_strays(pieces: Sequence[_Word], whole: str) -> list[_Word]:
    """Drops the short pieces that do not continue a neighbor, as in any date or price."""
    joined = set()
    for first, second in itertools.pairwise(pieces):
        if second[0].start() - first[0].end() <= _CLOSE and first[1] + second[1] in whole:
            joined |= {first, second}
    return [piece for piece in pieces if piece in joined or len(piece[1]) >= _SHORTEST_LONE_PIECE]


@functools.lru_cache(maxsize=_WORDS_REMEMBERED)
def _decoded(word: str) -> str:
    """Returns the skeleton of a word, or of the character that an escape stands for."""
    if word.startswith(("\\u", "%")):
        return skeleton(chr(int(word.lstrip("\\u%"), 16)))
    return "" if word.startswith("\\") else skeleton(word)


def _places(word: re.Match[str], letters: str) -> list[tuple[int, int]]:
    """Returns the characters of the text that each of a word's `letters` came from."""
    if len(letters) != len(word[0]):
        return [word.span()] * len(letters)
    return [(position, position + 1) for position in range(*word.span())]


def _starts(part: str, text: str) -> Iterator[int]:
    start = text.find(part)
    while start >= 0:
        yield start
        start = text.find(part, start + 1)


def _stands_out(text: str, start: int, end: int, length: int) -> bool:
    """Tells whether `text[start:end]` is more than a chance part of a longer word or number."""
    if length >= _SHORTEST_INSIDE_A_WORD:
        return True
    before = re.sub(rf"(?:{_ESCAPE})$", " ", text[max(0, start - 6) : start])[-1:]
    edges = [before + text[start], text[end - 1 : end + 1]]
    return not any(len(edge) == 2 and _is_one_run(edge) for edge in edges)


def _is_one_run(pair: str) -> bool:
    # Scripts without case, such as Chinese, write no spaces between words.
    return pair.isdigit() or all(letter.lower() != letter.upper() for letter in pair)


def _is_inside(word: re.Match[str], found: Sequence[Occurrence]) -> bool:
    return any(other.start <= word.start() and word.end() <= other.end for other in found)
