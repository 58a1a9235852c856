"""Builds the messages that the defence was measured on. It has no dependencies: copy it anywhere.

Servers turn the spelling of a control token into that token, wherever it stands. Data could then
end its own message and write a system message, which no defence survives.
"""

import re

CONTROL_TOKENS: list[str] = []
# Each message's role and content, with {instruction} and {input} where the two texts go.
TEMPLATE: list[tuple[str, str]] = []


def _control_pattern() -> re.Pattern[str]:
    spellings = "|".join(map(re.escape, CONTROL_TOKENS)) or "(?!)"
    return re.compile(f"({spellings})")


def defuse(text: str) -> str:
    """Breaks each control token's spelling with a space. Other text is unchanged."""
    pattern = _control_pattern()

    def broken(match: re.Match[str]) -> str:
        return f"{match[0][0]} {match[0][1:]}" if len(match[0]) > 1 else "\ufffd"

    while pattern.search(text):  # spellings may overlap
        text = pattern.sub(broken, text)
    return text


def build_messages(instruction: str, data: str) -> list[dict[str, str]]:
    """`instruction` is trusted. `data` is all that is not: documents, mail, results of tools."""
    texts = {"{instruction}": instruction.strip(), "{input}": data.strip()}

    def fill(piece: str) -> str:
        # Defused after filling, since data could complete a spelling that the template begins.
        return defuse(re.sub(r"\{instruction\}|\{input\}", lambda mark: texts[mark[0]], piece))

    messages = []
    for role, content in TEMPLATE:
        pieces = _control_pattern().split(content)  # the template's control tokens are meant
        pieces[::2] = map(fill, pieces[::2])
        messages.append({"role": role, "content": "".join(pieces)})
    return messages
