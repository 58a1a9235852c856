"""The order of a study's work, and its verdict."""

import collections
import dataclasses
from collections.abc import Sequence

from dtjax.align.anchors import match_anchors, vocabulary
from dtjax.base import progress
from dtjax.base import study_results as names
from dtjax.base.errors import DtjaxError
from dtjax.base.results import Evaluation
from dtjax.base.settings import (
    AdaptSettings,
    ColumnSettings,
    DeviceSettings,
    EvaluateSettings,
    ModelSettings,
    StudySettings,
    SweepSettings,
    TransferSettings,
)
from dtjax.base.storage import Path
from dtjax.base.study_results import Claim, StudyResult
from dtjax.checkpoint.target import carried_layout, open_model, open_target
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.commands.finish import finish_run
from dtjax.evaluate import verdict
from dtjax.evaluate.caveats import find_caveats
from dtjax.evaluate.evaluator import Measurement
from dtjax.runs.folder import RunFolder, open_run
from dtjax.runtime import hosts
from dtjax.study import plan
from dtjax.study.analysis import percentile_interval
from dtjax.study.claims import judge_claims
from dtjax.study.design import Design, Rows
from dtjax.study.direction import Crossing, Findings
from dtjax.study.side import Side
from dtjax.tokens.value import Tokens

_FULL_SEED_OFFSETS = 1_000_000, 2_000_000
_SHOWN_ANSWERS = names.NONE, names.FULL, names.PROCRUSTES, names.adapted_name("transferred")


def run_study(
    model: Path,
    *,
    source: Path,
    tokens: Tokens | Path | None = None,
    native_tokens: Tokens | Path | None = None,
    tasks: Path | None = None,
    test_tasks: Path | None = None,
    sentences: Path | None = None,
    out: Path | None = None,
    running: ModelSettings = ModelSettings(),
    transfer: TransferSettings = TransferSettings(),
    training: AdaptSettings = AdaptSettings(),
    sweep: SweepSettings = SweepSettings(),
    study: StudySettings = StudySettings(),
    evaluation: EvaluateSettings = EvaluateSettings(),
    columns: ColumnSettings = ColumnSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> StudyResult:
    """Studies transfer from `source` to `model` (forwards) and back, and writes it all to `out`.

    `tokens` and `native_tokens` are the fully trained tokens of `source` and of `model`. Those that
    are not given are trained, once for each seed.
    """
    hosts.join(devices)
    design = Design(transfer, training, sweep, study, evaluation)
    rows = design.read_rows(tasks, test_tasks, sentences, columns)
    there, here = _open_sides(
        [(source, tokens), (model, native_tokens)], design, rows, running, devices
    )
    onward = match_anchors(there.checkpoint, here.checkpoint, transfer.anchors)
    back = match_anchors(here.checkpoint, there.checkpoint, transfer.anchors)
    caveats = [c for side in (there, here) for c in find_caveats(side.given, rows.test, evaluation)]

    with open_run(out, "study", here.checkpoint) as folder:
        for line in plan.describe([there, here]):
            progress.note(line)
        there.open(folder)
        here.open(folder)
        # One model's weights at a time, and every choice before the first test.
        theirs, their_cost = there.train_fully()
        there.target.model.unload()
        ours, our_cost = here.train_fully()
        outward = Crossing(there, here, onward, folder, theirs, ours)
        here.target.model.unload()
        homeward = Crossing(here, there, back, folder, ours, theirs)
        progress.note(f"Testing backwards, on {there.checkpoint.name}")
        backward = homeward.test(their_cost)
        there.target.model.unload()
        progress.note(f"Testing forwards, on {here.checkpoint.name}")
        forward = outward.test(our_cost)

        difference = percentile_interval(forward.resampled_gaps - backward.resampled_gaps)
        claims = judge_claims(forward.direction, backward.direction, difference)
        contaminated = training.recipe == "study" or any(t.contaminated for t in (*theirs, *ours))
        caveats = [*verdict.contamination(contaminated), *dict.fromkeys(caveats)]
        result = StudyResult(
            **folder.describe(
                source=source,
                tokens=tokens,
                native_tokens=native_tokens,
                tasks=tasks,
                test_tasks=test_tasks,
                sentences=sentences,
                running=here.target.settings,
                transfer=transfer,
                training=training,
                sweep=dataclasses.replace(sweep, seeds=design.seeds),
                study=study,
                evaluation=evaluation,
                columns=columns,
                devices=devices,
            ),
            forward=forward.direction,
            backward=backward.direction,
            claims=claims,
            contaminated=contaminated,
            verdict=_verdict(claims, design, here.tester.undefended.evaluation, caveats),
        )
        _finish(folder, result, design.seeds, {"forward": forward, "backward": backward})
    return result


def _open_sides(
    named: Sequence[tuple[Path, Tokens | Path | None]],
    design: Design,
    rows: Rows,
    running: ModelSettings,
    devices: DeviceSettings,
) -> list[Side]:
    checkpoints = [open_model(model) for model, _ in named]
    given = [load_matching_tokens(t, c) for (_, t), c in zip(named, checkpoints, strict=True)]
    counts = {len(tokens.values) if tokens else design.training.num_tokens for tokens in given}
    if len(counts) > 1:
        raise DtjaxError(
            f"the two models would have {min(counts)} and {max(counts)} tokens; give sets of one"
            " size, or set --num_tokens to that of the given one"
        )
    widths = {checkpoint.config.width for checkpoint in checkpoints}
    if len(widths) > 1 and design.study.starts == ("copied",):
        raise DtjaxError("tokens cannot be copied between different widths; give other --starts")
    sides = []
    for checkpoint, own, other, offset in zip(
        checkpoints, given, reversed(given), _FULL_SEED_OFFSETS, strict=True
    ):
        borrowed = carried_layout(other, vocabulary(checkpoint)) if other else ""
        target = open_target(
            checkpoint, running, own.layout if own else borrowed, min(counts), devices
        )
        sides.append(Side(target, own, design, rows, offset))
    return sides


def _verdict(
    claims: Sequence[Claim], design: Design, bare: Evaluation, caveats: Sequence[str]
) -> str:
    tally = collections.Counter(claim.outcome for claim in claims)
    outcomes = (names.SUPPORTED, names.CONTRADICTED, names.UNDECIDED)
    return " ".join(
        [
            *caveats,
            f"Of {len(claims)} claims, {', '.join(f'{tally[o]} {o}' for o in outcomes)} on this"
            f" pair (test rows: {bare.rows}; seeds: {len(design.seeds)}).",
            verdict.coverage(design.evaluation, bare),
        ]
    )


def _finish(
    folder: RunFolder, result: StudyResult, seeds: Sequence[int], ways: dict[str, Findings]
) -> None:
    measurements: dict[str, Measurement] = {}
    members = {}
    shown: dict[str, dict[str, str]] = {}
    for way, findings in ways.items():
        for name, own in findings.measurements.items():
            # The baselines have no seed.
            labels = [f"/seed {seed}" for seed in seeds] if len(own) == len(seeds) else [""]
            conditions = [f"{way}/{name}{label}" for label in labels]
            measurements |= dict(zip(conditions, own, strict=True))
            if name in _SHOWN_ANSWERS:
                shown.setdefault(f"{way}, seed {seeds[0]}", {})[name] = conditions[0]
        for name, kept in findings.tokens.items():
            for seed, tokens in zip(seeds, kept, strict=True):
                members[f"{way}-{name}-seed-{seed}".replace(" ", "-")] = tokens
    finish_run(folder, result, None, measurements, members=members, shown=shown)
