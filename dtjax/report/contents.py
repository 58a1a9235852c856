"""What the report of each kind of result holds, in order."""

import dataclasses
from collections.abc import Sequence

from dtjax.base import results
from dtjax.base.study_results import Direction, GeometryResult, Method, StudyResult
from dtjax.report import evaluation_tables, figures, study_tables, tables
from dtjax.report.adaptive import adaptive_tables
from dtjax.report.figures import Chart
from dtjax.report.published_figures import published_tables
from dtjax.report.tables import Table

Part = Table | Chart


@dataclasses.dataclass(frozen=True)
class Section:
    """A titled run of tables and charts. One without a title is only written as files."""

    title: str
    parts: Sequence[Part]


def sections(result: results.Result) -> list[Section]:
    """Returns the sections of the report of `result`, in order."""
    parts: list[Part] = []
    match result:
        case results.EvaluateResult():
            return _test_sections(result)
        case results.DefendResult():
            if result.alignment:
                parts.append(tables.norms_table(result.alignment))
            parts += _training_parts([result.training])
            return [*_test_sections(result), Section("How the tokens were made", parts)]
        case results.AdaptResult():
            if len(result.members) > 1:
                parts.append(tables.members_table(result.members))
            parts += _training_parts([member.training for member in result.members])
            return [Section("Training", parts)]
        case GeometryResult():
            parts += tables.geometry_tables(result.geometry)
            if result.geometry.cosines:
                parts.append(figures.cosine_map(result.geometry.cosines))
            return [Section("Geometry", parts)]
        case StudyResult():
            return _study_sections(result)
    return []


def _test_sections(result: results.EvaluateResult | results.DefendResult) -> list[Section]:
    columns = tables.conditions(result)
    evaluations: dict[tuple[str, ...], results.Evaluation] = {
        (name,): evaluation for name, evaluation in columns.items()
    }
    parts: list[Part] = [evaluation_tables.summary_table(result)]
    parts += evaluation_tables.dojo_tables(result)
    parts += evaluation_tables.baseline_tables(result)
    parts += adaptive_tables(result.adaptive)
    parts += [figures.budget_curves(name, attack) for name, attack in result.adaptive.items()]
    sections = [Section("Results", parts)]
    if metrics := evaluation_tables.metrics_tables(result):
        sections.append(Section("Usefulness in detail", metrics))
    measurements = evaluation_tables.measurement_table(["condition"], evaluations)
    files: list[Part] = [measurements, *evaluation_tables.coverage_tables(result)]
    return [*sections, Section("", [*files, figures.attack_bars(columns)])]


def _training_parts(trainings: Sequence[results.Training]) -> list[Part]:
    """The validations of the first of `trainings`, and the losses of all."""
    parts: list[Part] = [tables.training_table(trainings[0])]
    if trainings[0].losses:
        parts.append(figures.loss_curve(trainings))
    return parts


def _study_sections(result: StudyResult) -> list[Section]:
    study_sections = [Section("Summary", [study_tables.claims_table(result.claims)])]
    seeds = result.settings["seeds"]
    evaluations: dict[tuple[str, ...], results.Evaluation] = {}
    for way, direction in (("forward", result.forward), ("backward", result.backward)):
        title = f"{way.capitalize()}s: {direction.source} to {direction.target}"
        parts = _direction_parts(direction, result.settings["scales"], prefix=f"{way}-")
        study_sections.append(Section(title, parts))
        for name, method in _methods_and_checkpoints(direction).items():
            depends_on_seed = len(method.seeds) == len(seeds)
            for seed, evaluation in zip(seeds, method.seeds, strict=False):
                evaluations[way, name, str(seed) if depends_on_seed else ""] = evaluation
    measurements = evaluation_tables.measurement_table(["direction", "method", "seed"], evaluations)
    return [*study_sections, Section("", [measurements])]


def _methods_and_checkpoints(direction: Direction) -> dict[str, Method]:
    methods = dict(direction.methods)
    for start, curve in direction.curves.items():
        for step, point in zip(curve.steps, curve.points, strict=True):
            methods[f"{start} start at step {step}"] = point
    return methods


def _direction_parts(direction: Direction, scales: Sequence[float], prefix: str) -> list[Part]:
    parts: list[Part] = [study_tables.main_table(direction, prefix)]
    parts += study_tables.metrics_tables(direction, prefix)
    parts += published_tables(direction, prefix)
    parts.append(figures.convergence(direction, prefix))
    if scales:
        parts.append(figures.scale_sweep(direction, scales, prefix))
    parts += study_tables.convergence_tables(direction, prefix)
    parts.append(study_tables.attacks_table(direction, prefix))
    parts.append(study_tables.comparisons_table(direction, prefix))
    parts.append(study_tables.cost_table(direction, prefix))
    geometry = direction.geometry[0]
    for table in tables.geometry_tables(geometry, prefix):
        parts.append(dataclasses.replace(table, title=f"{table.title}, for the first seed"))
    if geometry.cosines:
        parts.append(figures.cosine_map(geometry.cosines, prefix))
    return parts
