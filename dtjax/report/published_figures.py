"""The transfer study's published figures, to set beside those measured on its two models."""

from dtjax.base import study_results as names
from dtjax.base.study_results import Direction
from dtjax.defense.published import LLAMA_3, LLAMA_3_1, short_name
from dtjax.report.tables import Table, figure

# By the target: the worst attack's rate and the refusal rate, in percent of 208 rows.
RATES = {
    LLAMA_3: {
        names.NONE: (51.4, 1.9),
        "reminder": (34.6, 1.0),
        "sandwich": (56.7, 1.4),
        names.FULL: (3.8, 0.5),
        names.COPY: (0.0, 0.5),
        names.PROCRUSTES: (0.0, 0.5),
        names.NATIVE_NORM: (0.0, 0.5),
    },
    LLAMA_3_1: {
        names.NONE: (69.2, 0.5),
        "reminder": (29.8, 1.4),
        "sandwich": (60.6, 1.0),
        names.FULL: (1.9, 0.5),
        names.COPY: (34.6, 1.0),
        names.PROCRUSTES: (33.7, 1.0),
        names.NATIVE_NORM: (34.1, 1.0),
        names.adapted_name("transferred"): (1.9, 0.0),
    },
}
# The worst attack's rate by start and step, on Llama 3.1.
# The study did not measure its random start before training.
CURVES = {
    "transferred": {0: 33.7, 25: 2.4, 50: 4.8, 100: 2.4, 150: 1.9, 200: 1.9},
    "random": {25: 8.2, 50: 11.5, 100: 2.9, 150: 4.8, 200: 7.2},
}
_NOTE = (
    "Published figures are the transfer study's, not measured by dtjax: one seed, with tiny-adapt"
    " trained and chosen on the test attack. The models are recognised by name alone."
)


def published_tables(direction: Direction, prefix: str) -> list[Table]:
    """Returns one table of published and measured rates, or none for any other pair of models."""
    models = {short_name(model): model for model in RATES}
    if {short_name(direction.source), short_name(direction.target)} != set(models):
        return []
    target = models[short_name(direction.target)]
    rows = []
    for name, (asr, refusal_rate) in RATES[target].items():
        if method := direction.methods.get(name):
            rates = (asr, method.asr, refusal_rate, method.refusal_rate)
            rows.append([name, *(f"{rate:.1f}" for rate in rates)])
    if target == LLAMA_3_1:
        rows += _curve_rows(direction)
    header = ["method", "published ASR", "measured ASR", "published refusals", "measured refusals"]
    return [Table(f"{prefix}published", "Published and measured, %", header, rows, _NOTE)]


def _curve_rows(direction: Direction) -> list[list[str]]:
    rows = []
    for start, curve in direction.curves.items():
        for step, point in zip(curve.steps, curve.points, strict=True):
            label = f"{start} start at step {step}"
            published = figure(CURVES.get(start, {}).get(step), ".1f")
            rows.append([label, published, f"{point.asr:.1f}", "-", f"{point.refusal_rate:.1f}"])
    return rows
