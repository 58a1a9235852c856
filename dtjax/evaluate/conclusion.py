"""A conclusion: the figures, the answers and the verdict of a test."""

import dataclasses
from typing import Any

from dtjax.base.results import Evaluation
from dtjax.evaluate.evaluator import CleanMeasurement, Measurement

UNDEFENDED, DEFENDED = "undefended", "defended"


@dataclasses.dataclass(frozen=True)
class Conclusion:
    """What a test came to.

    Attributes:
        fields: Those of a `TestedResult` that the test decides.
        final: The figures that were judged, with the warnings.
        measurements: Each side's figures and answers, by its name, the undefended one first.
        rearranged: The measurement of the defense's prompt without tokens, if there is one.
        files: What the test adds to the run folder, by name.
    """

    fields: dict[str, Any]
    final: Evaluation
    measurements: dict[str, Measurement]
    rearranged: CleanMeasurement | None
    files: dict[str, bytes]

    @property
    def conditions(self) -> dict[str, Measurement | CleanMeasurement]:
        """Every measurement whose answers are stored."""
        rearranged = {"rearranged": self.rearranged} if self.rearranged else {}
        return {UNDEFENDED: self.measurements[UNDEFENDED], **rearranged, **self.measurements}
