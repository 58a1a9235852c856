import numpy as np
import pytest

from dtjax import DtjaxError
from dtjax.sampling.scheduler import Request, generate
from tests import references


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
