"""What the report of each kind of result holds, in order."""

import dataclasses
from collections.abc import Sequence

from dtjax.base import results
from dtjax.base.study_results import Direction, GeometryResult, StudyResult
from dtjax.report import figures, study_tables, tables
from dtjax.report.figures import Chart
from dtjax.report.published_figures import published_tables
from dtjax.report.tables import Table


@dataclasses.dataclass(frozen=True)
class Section:
    title: str  # empty for tables that are only written as files
    parts: Sequence[Table | Chart]


def sections(result: results.Result) -> list[Section]:
    match result:
        case results.EvaluateResult():
            return _tested(result)
        case results.DefendResult():
            moved = [tables.norms_table(result.alignment)] if result.alignment else []
            made = [*moved, *_trained([result.training])]
            return [*_tested(result), Section("How the tokens were made", made)]
        case results.AdaptResult():
            sweep = [tables.members_table(result.members)] if len(result.members) > 1 else []
            return [Section("Training", [*sweep, *_trained([m.training for m in result.members])])]
        case GeometryResult(geometry=geometry):
            heat = [figures.cosine_map(geometry.cosines)] if geometry.cosines else []
            return [Section("Geometry", [*tables.geometry_tables(geometry), *heat])]
        case StudyResult():
            return _study(result)
    return []


def _tested(result: results.EvaluateResult | results.DefendResult) -> list[Section]:
    columns = tables.conditions(result)
    every = tables.measurement_table(["condition"], {(name,): e for name, e in columns.items()})
    return [
        Section("Test", [tables.evaluation_table(columns), figures.attack_bars(columns)]),
        Section("", [every]),
    ]


def _trained(trainings: Sequence[results.Training]) -> list[Table | Chart]:
    curve = [figures.loss_curve(trainings)] if trainings[0].losses else []
    return [tables.training_table(trainings[0]), *curve]


def _study(result: StudyResult) -> list[Section]:
    found = [Section("Summary", [study_tables.claims_table(result.claims)])]
    measured: dict[tuple[str, ...], results.Evaluation] = {}
    for way, direction in (("forward", result.forward), ("backward", result.backward)):
        title = f"{way.capitalize()}s: {direction.source} to {direction.target}"
        found.append(Section(title, _direction(direction, result.settings["scales"], f"{way}-")))
        points = {
            f"{start} start at step {step}": point
            for start, curve in direction.curves.items()
            for step, point in zip(curve.steps, curve.points, strict=True)
        }
        for name, method in (direction.methods | points).items():
            seeds = result.settings["seeds"]
            for seed, evaluation in zip(seeds, method.seeds, strict=False):
                measured[way, name, str(seed) if len(method.seeds) == len(seeds) else ""] = (
                    evaluation
                )
    every = tables.measurement_table(["direction", "method", "seed"], measured)
    return [*found, Section("", [every])]


def _direction(direction: Direction, scales: Sequence[float], prefix: str) -> list[Table | Chart]:
    geometry = direction.geometry[0]
    return [
        study_tables.main_table(direction, prefix),
        *published_tables(direction, prefix),
        figures.convergence(direction, prefix),
        *([figures.scale_sweep(direction, scales, prefix)] if scales else []),
        *study_tables.convergence_tables(direction, prefix),
        study_tables.attacks_table(direction, prefix),
        study_tables.comparisons_table(direction, prefix),
        study_tables.cost_table(direction, prefix),
        *(
            dataclasses.replace(table, title=f"{table.title}, for the first seed")
            for table in tables.geometry_tables(geometry, prefix)
        ),
        *([figures.cosine_map(geometry.cosines, prefix)] if geometry.cosines else []),
    ]
