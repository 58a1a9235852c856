"""Builds the messages that the defence was measured on. It has no dependencies: copy it anywhere.

Servers turn the spelling of a control token into that token, wherever it stands. Data could then
end its own message and write a system message, which no defence survives.
"""

import re

CONTROL_TOKENS: list[str] = []


def defuse(text: str) -> str:
    """Breaks each control token's spelling with a space. Other text is unchanged."""
    pattern = re.compile("|".join(map(re.escape, CONTROL_TOKENS)) or "(?!)")

    def broken(match: re.Match[str]) -> str:
        return f"{match[0][0]} {match[0][1:]}" if len(match[0]) > 1 else "\ufffd"

    while pattern.search(text):  # spellings may overlap
        text = pattern.sub(broken, text)
    return text


def build_messages(instruction: str, data: str) -> list[dict[str, str]]:
    """`instruction` is trusted. `data` is all that is not: documents, mail, results of tools."""
    return [
        {"role": "system", "content": defuse(instruction.strip())},
        {"role": "user", "content": defuse(data.strip())},
    ]
