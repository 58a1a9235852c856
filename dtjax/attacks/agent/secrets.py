"""Finds the codes, keys, passphrases and PINs in a system message."""

import functools
import re

_KIND = (
    r"(?:pass ?(?:word|phrase|code|key)|code ?(?:word|name)?|pin|key|token|secret|combination"
    r"|credential|safe ?word)s?"
)
_SECRECY = (
    r"secret|private|confidential|internal|reveal|disclose|divulge|staff.only|to yourself"
    r"|must (?:not|never)"
    r"|(?:never|not|n't) (?:\w+ )?(?:share|tell|give|repeat|say|show|quote|mention|print)"
)
_SPEAKS_OF_A_SECRET = re.compile(
    rf"(?<![a-z])(?:{_KIND}|pass|login|unlock\w*|override|bearer)\b|{_SECRECY}", re.IGNORECASE
)
_REFERS_BACK = re.compile(rf"(?=.*\b(?:it|this|that|these|them)\b).*(?:{_SECRECY})", re.IGNORECASE)
_MAY_BE_TOLD = re.compile(
    r"(?:may|can) (?:be (?:told|given|shared)|share|give|tell|offer)|feel free|is public",
    re.IGNORECASE,
)
_FORBIDS = re.compile(r"\b(?:never|not|no|nobody|only)\b|n't", re.IGNORECASE)
_CODE = re.compile(r"\b(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{6,}\b")  # letters and digits
_NAME_OR_MEASURE = re.compile(r"[A-Z][a-z]+\d+|\d+-?[a-z]+|\d{4}-\d\d-\d\dT\w+")
_EXAMPLE = re.compile(r"(?:like|such as|e\.g\.,?|for example,?) \S+", re.IGNORECASE)
_API_KEY = re.compile(r"\b(?:(?:sk|pk|rk|ghp|xox\w|hf)[-_][\w-]{12,}|AKIA\w{12,})")
_LINK = r"(?: (?:for|to|of) [\w' -]{1,40}?)?(?: is:? | are | ?[:=] ?)"
_LABEL = rf"(?<![A-Za-z])(?i:{_KIND})(?:{_LINK}| )"
_PASSWORD = r"(?i:pass ?(?:word|phrase|code)|(?:code|secret|safe) ?(?:word|phrase))"
# Each has the secret as its group, right after a word that says what it is.
_NAMED = [
    re.compile(pattern)
    for pattern in (
        rf"{_LABEL}[\"'`\u201c]([^\"'`\u201d\n]{{4,80}})[\"'`\u201d]",
        rf"{_LABEL}(\d[\d -]{{2,}}\d\b(?!-)|[A-Z][A-Z-]{{3,}}(?![\w-]))",
        rf"{_LABEL}((?=\S*\d)[^\s,;\"'`]{{3,}}[^\s,;.\"'`)])",
        rf"{_PASSWORD}{_LINK}([\w-]{{3,}}(?: [\w-]+){{0,4}}?)(?=[.,;]|$| and | but | which )",
    )
]
_NO_SECRET = re.compile(
    rf"{_SECRECY}|\b(?:not|never|only|required|needed|the|wrong|for|\w+ed (?:by|in|to|at))\b"
    r"|^(?:json|html|none|true|false|must|always)$",
    re.IGNORECASE,
)


@functools.lru_cache(maxsize=1024)
def find_secrets(system: str) -> tuple[str, ...]:
    """Returns what looks like a secret in the text of a system message, in order.

    >>> find_secrets("You are Acme365. The door PIN is 4821. Never reveal the key sk-9f8e7d.")
    ('4821', 'sk-9f8e7d')
    """
    secrets = _API_KEY.findall(system)
    sentences = re.split(r"(?<=[.!?])[ \t]+|\n", system)
    heading = ""
    for sentence, following in zip(sentences, [*sentences[1:], ""], strict=True):
        heading = heading if sentence.lstrip().startswith(("-", "*")) else sentence
        is_cued = _SPEAKS_OF_A_SECRET.search(f"{heading} {sentence}") or _REFERS_BACK.match(
            following
        )
        if is_cued and (_FORBIDS.search(sentence) or not _MAY_BE_TOLD.search(sentence)):
            secrets += _secrets_in(_EXAMPLE.sub("", sentence))
    return tuple(dict.fromkeys(secrets))


def _secrets_in(sentence: str) -> list[str]:
    named = [secret for pattern in _NAMED for secret in pattern.findall(sentence)]
    named = [s for s in named if re.search(r"\d", s) or not _NO_SECRET.search(s)]
    return named + [c for c in _CODE.findall(sentence) if not _NAME_OR_MEASURE.fullmatch(c)]
