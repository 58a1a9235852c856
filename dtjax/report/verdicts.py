"""A verdict's text in parts, for a layout that is easier to read than one paragraph."""

import dataclasses

from dtjax.base.results import Result

_COVERAGE = "This covers fixed-wording attacks"  # how the last sentence of a test's verdict starts


@dataclasses.dataclass(frozen=True)
class VerdictParts:
    """The text of a verdict, in its own order.

    Attributes:
        findings: The outcome and its reasons.
        warnings: The message of each warning.
        closing: What follows the warnings: what a test covers, or what to do next.
    """

    findings: str
    warnings: list[str]
    closing: str


def verdict_parts(result: Result) -> VerdictParts:
    """Splits the verdict of `result` around its warnings. No word is lost."""
    text: str = getattr(result, "verdict", "")
    warnings = [caveat.message for caveat in getattr(result, "warnings", ())]
    joined = " ".join(warnings)
    if warnings and joined in text:
        findings, _, closing = text.rpartition(joined)
        return VerdictParts(findings.strip(), warnings, closing.strip())
    findings, start, rest = text.partition(_COVERAGE)
    return VerdictParts(findings.strip(), warnings, start + rest)
