"""What a study is about to do, and roughly how long that takes, before any weights load."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dtjax.base.limits import AGENT_LABEL_TOKENS, LOCAL_REPLY_TOKENS
from dtjax.runtime.device import product_speed
from dtjax.runtime.packing import Ids, tree_size
from dtjax.study.model import StudyModel

_SAMPLE_ROWS = 16
_BASELINE_TESTS = 3.5  # no defense with its two controls, Reminder and Sandwich
_FIXED_TESTS = 5  # full training, copy, Procrustes, native norm and random tokens
_OPENING_TOKENS = 12  # of an answer to an attack that is judged by its start
# Both measured on a CPU.
_EFFICIENCY = 0.5  # the share of the peak speed that packed rows reach
_DECODING_PENALTY = 1.8  # what writing a token costs, relative to reading one


class _Counts(NamedTuple):
    members: int  # runs of tiny-adapt
    tests: float  # passes over the test rows
    validations: int  # passes over the validation rows


def describe(models: Sequence[StudyModel]) -> list[str]:
    """Returns the lines that tell the user the size of the study, and its likely duration."""
    first = models[0]
    design = first.design
    seeds = ",".join(map(str, design.seeds))
    lines = [
        f"Plan: seeds {seeds}; {len(first.tester.logs)} test rows and"
        f" {len(first.validator.logs)} validation rows"
    ]
    full_training = f"{design.study.full_steps} steps of full training for each seed"
    for model in models:
        counts = _counts(model)
        lines.append(
            f"  {model.checkpoint.name}: {'given tokens' if model.given else full_training};"
            f" {counts.members} runs of tiny-adapt for {design.training.steps} steps;"
            f" {counts.validations} validations; at most {counts.tests:.0f} tests"
        )
    placement = first.target.model.placement
    peak_speed = product_speed(first.target.model.config.dtype) * placement.mesh.size
    seconds = sum(map(_flops, models)) / (peak_speed * _EFFICIENCY)
    duration = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{math.ceil(seconds / 60)} min"
    lines.append(
        f"  Roughly {duration} on the {placement.plan.name}, less whatever is already done"
    )
    return lines


def _counts(model: StudyModel) -> _Counts:
    design = model.design
    seeds = len(design.seeds)
    starts = len(design.study.starts)
    checkpoints = len(design.checkpoints)
    members = seeds * starts * max(1, len(design.sweep.learning_rates))
    distinct_seeds = 1 if model.given else seeds
    unadapted_tests = (_FIXED_TESTS + len(design.study.scales)) * distinct_seeds
    adapted_tests = seeds * (starts * checkpoints + 1)
    return _Counts(
        members=members,
        tests=_BASELINE_TESTS + unadapted_tests + adapted_tests,
        validations=members * checkpoints + 1,
    )


def _flops(model: StudyModel) -> float:
    """Estimates the floating-point operations of all the study's work on one model."""
    design = model.design
    config = model.target.model.config
    builder = model.target.builder
    body_flops = 2 * config.layer_weights  # for each token
    head_flops = 2 * config.vocab_size * config.width

    def answering(prompts: list[Ids], answer_tokens: float) -> float:
        reading = tree_size(prompts) * body_flops
        writing = answer_tokens * (body_flops + head_flops) * _DECODING_PENALTY
        return reading + writing

    # One row of a test or a validation.
    sample = model.tester.logs[:_SAMPLE_ROWS]
    limit = design.evaluation.max_new_tokens or LOCAL_REPLY_TOKENS
    asked = [
        probe
        for turns in sample
        for probe in model.tester.prober.probes(turns)
        if not probe.control
    ]
    prompts = [builder.render(probe.conversation).ids for probe in asked]
    limits = [
        _OPENING_TOKENS if probe.suite and probe.suite.opening_only else limit for probe in asked
    ]
    answer_tokens = sum(min(_typical_length(each), limit) for each in limits)
    row_flops = answering(prompts, answer_tokens) / len(sample)

    # One training step, forwards and backwards, and the labels that it needs.
    examples = model.tiny_examples[0]
    prompts = examples.first_prompts()
    tasks = examples.samples_used(1)
    least_label = AGENT_LABEL_TOKENS if any(task.is_agentic for task in tasks) else 0
    label_length = _typical_length(max(design.training.answer_tokens, least_label))
    label_flops = len(prompts) * label_length * (body_flops + head_flops)
    step_flops = 2 * (tree_size(prompts) * body_flops + label_flops)
    clean_prompts = [builder.render(task).ids for task in tasks]
    labelling_flops = answering(clean_prompts, len(tasks) * label_length)

    counts = _counts(model)
    rows = counts.tests * len(model.tester.logs) + counts.validations * len(model.validator.logs)
    full_steps = len(model.full_examples) * design.study.full_steps
    steps = full_steps + counts.members * design.training.steps
    labelled_steps = full_steps + len(design.seeds) * design.training.steps
    alignment_flops = 4 * config.vocab_size * config.width**2
    return (
        row_flops * rows + step_flops * steps + labelling_flops * labelled_steps + alignment_flops
    )


def _typical_length(limit: int) -> float:
    """Returns an answer's likely tokens. Short limits are mostly reached, and long ones seldom."""
    return min(0.8 * limit, 100)
