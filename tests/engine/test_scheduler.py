import dataclasses
import types

import numpy as np
import pytest
import scipy.stats
import torch

from dtjax import DtjaxError
from dtjax.engine import scheduler, steps
from dtjax.engine.engine import Request
from dtjax.runtime.device import device_plan
from dtjax.runtime.packing import tree_size
from tests import references
from tests.generating import generate


@pytest.fixture(scope="module")
def requests():
    rng = np.random.default_rng(0)
    stems = [tuple(rng.integers(0, 1000, n).tolist()) for n in rng.integers(2, 90, 60)]
    ends = [tuple(rng.integers(0, 1000, n).tolist()) for n in (0, 3, 20)]
    return [Request(stem + end, int(rng.integers(1, 120))) for stem in stems for end in ends]


def answers(target, requests, stop_ids=(1001,), **options):
    done = generate(target.model.params, None, requests, stop_ids, **options)
    return [completion.ids for completion in sorted(done, key=lambda c: c.index)]


def test_a_row_in_a_changing_batch_equals_the_row_alone(tiny_target, requests):
    together = answers(tiny_target, requests)
    assert together[::9] == [answers(tiny_target, [request])[0] for request in requests[::9]]


def test_rows_evicted_from_a_full_cache_finish_unchanged(tiny_target, requests):
    assert answers(tiny_target, requests, cache_slots=900) == answers(tiny_target, requests)


def test_a_draw_depends_on_its_seed_and_not_on_the_batch(tiny_target, requests):
    drawn = [dataclasses.replace(r, temperature=1.0, seed=n) for n, r in enumerate(requests[:40])]
    together = answers(tiny_target, [*drawn, requests[0]], cache_slots=900)
    assert together[:-1:9] == [answers(tiny_target, [request])[0] for request in drawn[::9]]
    assert together[-1] == answers(tiny_target, requests[:1])[0] != together[0]


def test_draws_follow_the_softmax_of_transformers_logits(tiny, tiny_target):
    prompt, temperature, count = (5, 6, 7), 0.3, 600
    reference = references.load_reference(tiny)
    drawn = answers(tiny_target, [Request(prompt, 2, None, temperature, n) for n in range(count)])
    drawn = np.array([ids for ids in drawn if len(ids) == 2])
    with torch.no_grad():
        ids = torch.tensor([(*prompt, first) for first in drawn[:, 0]])
        logits = reference(ids).logits[:, -2:].double()
    chances = torch.softmax(logits / temperature, -1).numpy()
    # The chance of all likelier tokens, plus a random part of its own, is uniform for a true draw.
    own = np.take_along_axis(chances, drawn[..., None], -1)
    parts = np.random.default_rng(0).random(drawn.shape)
    places = (chances * (chances > own)).sum(-1) + parts * own[..., 0]
    assert scipy.stats.kstest(places.ravel(), "uniform").pvalue > 0.01
    assert abs(np.corrcoef(places.T)[0, 1]) < 0.15


def test_every_stop_id_ends_an_answer(tiny_target, requests):
    prompts = [Request(request.prompt, 12) for request in requests[:6:3]]
    free = answers(tiny_target, prompts)
    stops = [free[0][3], free[1][5]]
    stopped = answers(tiny_target, prompts, stops)
    assert stopped == [free[0][:4], free[1][:6]]


def test_a_settled_row_leaves_early(tiny_target, requests):
    prompt = requests[0].prompt
    full, cut = answers(tiny_target, [Request(prompt, 60), Request(prompt, 60, lambda _: True)])
    assert len(cut) < len(full)
    assert cut == full[: len(cut)]


def test_output_that_is_not_finite_is_an_error_not_an_answer(tiny_target, requests):
    params = tiny_target.model.params
    with pytest.raises(DtjaxError, match="not finite"):
        list(
            generate(
                params.replace(embedding=params.embedding * np.nan), None, requests[:1], [1001]
            )
        )


def test_a_prompt_wider_than_a_row(tiny_target, tiny):
    prompt = tuple(np.random.default_rng(1).integers(0, 1000, 1300).tolist())
    expected = references.greedy(references.load_reference(tiny), None, [prompt], 8, [1001])
    assert answers(tiny_target, [Request(prompt, 8)]) == expected


def test_a_shared_start_is_computed_and_stored_once(tiny_target, tiny, monkeypatch):
    rng = np.random.default_rng(2)
    start = tuple(rng.integers(0, 1000, 1000).tolist())
    prompts = [start + tuple(rng.integers(0, 1000, 12).tolist()) for _ in range(150)]
    prefill = steps.prefill
    counts = []

    def counting_prefill(params, tokens, prompt_tokens, *rest):
        counts.append(int((np.asarray(prompt_tokens.rows) >= 0).sum()))
        return prefill(params, tokens, prompt_tokens, *rest)

    monkeypatch.setattr(steps, "prefill", counting_prefill)
    # Two copies of the start would not fit, and all rows leave the cache several times over.
    written = answers(tiny_target, [Request(prompt, 3) for prompt in prompts], cache_slots=1600)

    assert sum(counts) == tree_size([prompt[:-1] for prompt in prompts])
    reference = references.load_reference(tiny)
    assert written[::75] == references.greedy(reference, None, prompts[::75], 3, [1001])


def test_nested_prompts_finish_in_a_cache_that_barely_holds_one(tiny_target):
    # Each prompt adds one token to the one before, and that token takes a page of its own.
    nested = [Request(tuple(range(length)), 20) for length in range(1, 60)]
    assert answers(tiny_target, nested, cache_slots=112) == answers(tiny_target, nested)


@pytest.mark.parametrize(("platform", "expected"), [("cpu", 64), ("gpu", 70), ("tpu", 70)])
def test_only_a_cpu_holds_rows_back_to_save_padding(platform, expected):
    plan = device_plan(types.SimpleNamespace(platform=platform))
    assert scheduler.rows_to_decode(70, plan) == expected
