"""What a study is about to do, and roughly how long that takes, before any weights load."""

import math
from collections.abc import Sequence

from dtjax.runtime.device import product_speed
from dtjax.runtime.packing import Ids, tree_size
from dtjax.study.side import Side

_SAMPLE_ROWS = 16
_BASELINE_TESTS = 3.5  # no defence with its two controls, Reminder and Sandwich
_FIXED_TESTS = 5  # full training, copy, Procrustes, native norm and random tokens
_OPENING_TOKENS = 12  # of an answer to an attack that is judged by its start
# Measured on a CPU: the share of the peak that packed rows reach, and what decoding adds.
_EFFICIENCY, _DECODING_PENALTY = 0.5, 1.8


def describe(sides: Sequence[Side]) -> list[str]:
    first = sides[0]
    design, model = first.design, first.target.model
    speed = product_speed(model.config.dtype) * model.placement.mesh.size
    lines = [
        f"Plan: seeds {','.join(map(str, design.seeds))}; {len(first.tester.tasks)} test rows and"
        f" {len(first.validator.tasks)} validation rows"
    ]
    total = 0.0
    for side in sides:
        members, tests, validations = _counts(side)
        full = f"{design.study.full_steps} steps of full training for each seed"
        lines.append(
            f"  {side.checkpoint.name}: {'given tokens' if side.given else full}; {members} runs of"
            f" tiny-adapt for {design.training.steps} steps; {validations} validations; at most"
            f" {tests:.0f} tests"
        )
        total += _work(side) / (speed * _EFFICIENCY)
    span = f"{total / 3600:.1f} hours" if total > 5400 else f"{math.ceil(total / 60)} min"
    lines.append(
        f"  Roughly {span} on the {model.placement.plan.name}, less whatever is already done"
    )
    return lines


def _counts(side: Side) -> tuple[int, float, int]:
    design = side.design
    seeds, starts, steps = len(design.seeds), len(design.study.starts), len(design.checkpoints)
    members = seeds * starts * max(1, len(design.sweep.learning_rates))
    untrained = (_FIXED_TESTS + len(design.study.scales)) * (1 if side.given else seeds)
    tests = _BASELINE_TESTS + untrained + seeds * (starts * steps + 1)
    return members, tests, members * steps + 1


def _work(side: Side) -> float:
    """Floating-point operations in products with the weights."""
    design, config, builder = side.design, side.target.model.config, side.target.builder
    body = 2 * config.layer_weights
    head = 2 * config.vocab_size * config.width

    def answering(prompts: list[Ids], written: float) -> float:
        return tree_size(prompts) * body + written * (body + head) * _DECODING_PENALTY

    sample, most = side.tester.tasks[:_SAMPLE_ROWS], design.evaluation.max_new_tokens
    asked = [probe for task in sample for probe in side.tester.probes_of(task)]
    row = answering(
        [builder.build(probe.instruction, probe.data) for probe in asked],
        sum(_typical(_OPENING_TOKENS if p.suite == "hacked" else most, most) for p in asked),
    ) / len(sample)
    examples = side.tiny_examples[0]
    prompts, answer = examples.first_prompts(), _typical(design.training.answer_tokens, math.inf)
    step = 2 * (tree_size(prompts) * body + len(prompts) * answer * (body + head))
    tasks = examples.tasks_used(1)
    labels = answering([builder.build(t.instruction, t.input) for t in tasks], len(tasks) * answer)
    members, tests, validations = _counts(side)
    full_steps = len(side.full_examples) * design.study.full_steps
    return (
        row * (tests * len(side.tester.tasks) + validations * len(side.validator.tasks))
        + step * (full_steps + members * design.training.steps)
        + labels * (full_steps + len(design.seeds) * design.training.steps)
        + 4 * config.vocab_size * config.width**2
    )


def _typical(limit: int, most: float) -> float:
    """Short limits are mostly reached, and long ones seldom."""
    return min(0.8 * limit, most, 100)
