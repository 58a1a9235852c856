"""What the engine keeps between calls changes no answer, and saves work."""

import weakref

import numpy as np
import pytest

from dtjax import DtjaxError
from dtjax.engine import cache_size, scheduler, steps
from dtjax.engine import engine as engine_module
from dtjax.engine.drafts import Drafter
from dtjax.engine.engine import Engine, Request, free_accelerator_memory
from dtjax.engine.kv_cache import PAGE_SIZE
from dtjax.engine.prefixes import PrefixTree
from tests.conftest import slow_except

STOP_IDS = [1001]
SLOTS = 900


@pytest.fixture
def engine(tiny_target):
    return Engine(tiny_target.model.params, cache_slots=SLOTS)


def words(rng, length):
    return tuple(rng.integers(0, 1000, length).tolist())


def soft_tokens(engine, seed):
    return np.random.default_rng(seed).normal(0, 1, (3, engine.params.config.width))


def complete(engine, tokens, requests):
    done = engine.generate(tokens, requests, STOP_IDS, keep_hidden=True)
    return sorted(done, key=lambda completion: completion.index)


def work(engine, tokens, *prompts):
    """How many tokens it takes to write one token after each prompt."""
    before = engine.tokens_computed
    complete(engine, tokens, [Request(prompt, 1) for prompt in prompts])
    return engine.tokens_computed - before


def assert_like_a_fresh_engine(engine, tokens, requests):
    fresh = Engine(engine.params, cache_slots=SLOTS)
    completions = complete(engine, tokens, requests)
    for ours, expected in zip(completions, complete(fresh, tokens, requests), strict=True):
        assert ours.ids == expected.ids
        np.testing.assert_allclose(ours.hidden, expected.hidden, atol=1e-3)
    return completions, fresh.tokens_computed


@pytest.mark.parametrize("seed", slow_except(range(3), 0))
def test_any_sequence_of_calls_answers_like_fresh_engines_with_less_work(engine, seed):
    rng = np.random.default_rng(seed)
    token_sets = [None, soft_tokens(engine, 0), soft_tokens(engine, 1)]
    seen = [words(rng, 60)]
    fresh_work = 0
    for _ in range(12):
        tokens = token_sets[rng.integers(3)]
        requests = []
        for _ in range(rng.integers(1, 9)):
            earlier = seen[rng.integers(len(seen))]
            prompt = earlier[: rng.integers(40, 200)] + words(rng, rng.choice([0, 1, 30]))
            if tokens is None:
                prompt = tuple(id for id in prompt if id >= 0)
            else:
                place = rng.choice([0, 45, len(prompt)])
                prompt = (*prompt[:place], -1, -2, -3, *prompt[place:])
            requests.append(Request(prompt, int(rng.integers(1, 30))))
        completions, computed = assert_like_a_fresh_engine(engine, tokens, requests)
        fresh_work += computed
        seen += [(*requests[done.index].prompt, *done.ids) for done in completions]
    assert SLOTS < engine.tokens_computed < fresh_work


def test_drafts_change_no_answer_and_save_steps(engine, monkeypatch):
    rng = np.random.default_rng(0)
    tokens = soft_tokens(engine, 0)
    start = words(rng, 30)
    requests = [Request((*start, -1, *words(rng, 3 * n)), 20 + 9 * n) for n in range(4)]
    requests += [Request(start, 50, settled=lambda ids: len(ids) > 12), Request(start, 0)]
    expected = complete(Engine(engine.params, cache_slots=SLOTS), tokens, requests)
    monkeypatch.setattr(scheduler, "_LEAST_BYTES_FOR_DRAFTS", 0)
    complete(engine, tokens, requests)
    draft = engine._drafter.draft

    def sometimes_wrong(ids, most):
        return [token if rng.random() < 0.7 else 3 for token in draft(ids, most)]

    monkeypatch.setattr(engine._drafter, "draft", sometimes_wrong)
    for chosen in ([0, 1, 2, 3, 4, 5], [4, 5], [0, 2], [3]):
        completions = complete(engine, tokens, [requests[index] for index in chosen])
        for ours, index in zip(completions, chosen, strict=True):
            assert ours.ids == expected[index].ids
            np.testing.assert_allclose(ours.hidden, expected[index].hidden, atol=1e-3)

    monkeypatch.setattr(engine._drafter, "draft", draft)
    rises = []
    (again,) = engine.generate(tokens, requests[3:4], STOP_IDS, on_progress=rises.append)
    assert again.ids == expected[3].ids
    assert len(rises) < len(again.ids) / 4
    # A stop token in the middle of a draft ends the answer there.
    stop_id = again.ids[11]
    (stopped,) = engine.generate(tokens, requests[3:4], [stop_id])
    assert stopped.ids == again.ids[: again.ids.index(stop_id) + 1]


@pytest.mark.parametrize("seed", range(5))
def test_distinct_tokens_are_the_different_starts(seed):
    rng = np.random.default_rng(seed)
    tree = PrefixTree()
    starts = set()
    for _ in range(200):
        sequence = rng.integers(-1, 2, rng.integers(0, 9))
        tree.add(sequence)
        starts |= {tuple(sequence[: end + 1]) for end in range(len(sequence))}
        assert tree.size == len(starts)


def test_a_draft_continues_the_longest_match():
    drafter = Drafter()
    assert drafter.draft([1, 2, 3, 4, 5, 6, -1, 1, 2, 3], 7) == [4, 5]
    assert drafter.draft([1, 2, 3, 4, 5, 6, 2, 3], 7) == []
    drafter.remember((9, 1, 2, 3), [7, 8, 7, 8])
    drafter.remember((0, 1, 2, 3), [5, 5, 5, 5])
    assert drafter.draft([9, 1, 2, 3], 7) == [7, 8, 7]
    assert drafter.draft([9, 1, 2, 3], 1) == [7]


def test_only_what_precedes_the_first_changed_token_is_shared(engine):
    rng = np.random.default_rng(0)
    prompt = (*words(rng, 100), -1, *words(rng, 9), -2, -3, *words(rng, 8))
    first, second = soft_tokens(engine, 0), soft_tokens(engine, 1)
    assert work(engine, None, prompt[:100]) == 100
    assert work(engine, first, prompt) == 20
    assert work(engine, second, prompt) == 20
    assert work(engine, first.copy(), prompt) == 1
    first[2] += 1  # in place, as an optimiser might
    assert work(engine, first, prompt) == 9


def test_a_later_turn_reads_only_what_follows_the_answer(engine):
    prompt = tuple(range(50))
    (done,) = complete(engine, None, [Request(prompt, 9)])
    assert work(engine, None, (*prompt, *done.ids, 7, 8)) == 3


def test_a_follow_up_is_written_before_the_cache_forgets_its_start(engine):
    rng = np.random.default_rng(0)
    prompts = [words(rng, 150) for _ in range(20)]  # three times what the cache holds

    def asking(prompt, more):
        def follow_up(ids):
            return asking((*prompt, *ids, 7), more - 1) if more else None

        return Request(prompt, 6, follow_up=follow_up)

    done = complete(engine, None, [asking(prompt, 2) for prompt in prompts])
    assert [(one.index, one.depth) for one in done] == [(n // 3, n % 3) for n in range(60)]
    assert engine.tokens_computed == engine.tokens_distinct
    last_prompt = (*prompts[0], *done[0].ids, 7, *done[1].ids, 7)
    assert complete(engine, None, [Request(last_prompt, 6)])[0].ids == done[2].ids


def test_a_follow_up_that_the_cache_cannot_hold_is_left_out(engine):
    request = Request((1, 2, 3), 2, follow_up=lambda _: Request((1, 2, 3), SLOTS))
    assert [one.depth for one in complete(engine, None, [request])] == [0]


def test_a_soft_token_may_end_a_prompt(engine):
    tokens = np.asarray(engine.params.embedding)[[7]]
    soft, plain = complete(engine, tokens, [Request((5, 6, -1), 4), Request((5, 6, 7), 4)])
    np.testing.assert_allclose(soft.hidden, plain.hidden, atol=1e-4)


def test_a_place_without_a_token_is_an_error(engine):
    with pytest.raises(DtjaxError, match="soft token 4, but 3 were given"):
        work(engine, soft_tokens(engine, 0), (5, -4, 6))


def test_the_least_recently_used_prompt_goes_first(engine):
    rng = np.random.default_rng(0)
    used_again, unused, new = (words(rng, 320) for _ in range(3))
    for prompt in (used_again, unused, used_again, new):
        work(engine, None, prompt)
    assert work(engine, None, used_again) == 1
    assert work(engine, None, unused) == 320


def test_attention_reads_no_page_of_an_old_prompt(engine, monkeypatch):
    rng = np.random.default_rng(0)
    work(engine, None, *(words(rng, 100) for _ in range(7)))
    decode, pages_read = steps.decode, []

    def counting(params, state, reads, *rest):
        pages_read.append(int((np.asarray(reads.pages) >= 0).sum()))
        return decode(params, state, reads, *rest)

    monkeypatch.setattr(steps, "decode", counting)
    work(engine, None, words(rng, 2 * PAGE_SIZE + 1))
    assert pages_read == [3]


def test_a_large_budget_does_not_shrink_the_batch(engine):
    requests = [Request((5, 6, n), 800, settled=lambda _: True) for n in range(4)]
    rises = []
    list(engine.generate(None, requests, [-5], on_progress=rises.append))
    assert rises == [2, 4 * engine.params.placement.plan.decode_steps]


def test_an_abandoned_call_disturbs_no_other(engine):
    requests = [Request(tuple(range(n, n + 40)), 2 + 9 * n) for n in range(3)]
    waiting = engine.generate(None, requests, STOP_IDS)
    first = next(waiting)
    completions, _ = assert_like_a_fresh_engine(engine, None, requests)
    assert [done.ids for done in (first, *waiting)] == [done.ids for done in completions]


def test_a_caller_that_stops_at_the_last_completion_leaves_the_cache(engine):
    next(engine.generate(None, [Request((5, 6, 7), 1)], STOP_IDS))
    assert work(engine, None, (5, 6, 7)) == 1


def test_output_that_is_not_finite_spoils_no_later_call(engine):
    with pytest.raises(DtjaxError, match="not finite"):
        work(engine, soft_tokens(engine, 0) * np.nan, (5, -1, *range(40)))
    assert_like_a_fresh_engine(engine, None, [Request((5, 6), 4)])


def test_the_cache_grows_once(tiny_target, monkeypatch):
    sizes, empty_cache = [], engine_module.empty_cache

    def noting(config, placement, num_slots):
        sizes.append(num_slots)
        return empty_cache(config, placement, num_slots)

    monkeypatch.setattr(engine_module, "empty_cache", noting)
    monkeypatch.setattr(cache_size, "SMALL_POOL_SLOTS", SLOTS)  # sizes that are compiled already
    monkeypatch.setattr(cache_size, "affordable_slots", lambda *_: 2048)
    engine = Engine(tiny_target.model.params)
    rng = np.random.default_rng(0)
    for length in [200] * 12 + [5, 250]:
        work(engine, None, words(rng, length))
    assert len(sizes) == 2


@pytest.mark.parametrize(("device_bytes", "is_freed"), [(None, False), (2**34, True)])
def test_only_an_accelerator_gives_up_its_cache(engine, monkeypatch, device_bytes, is_freed):
    waiting = engine.generate(None, [Request((5, 6, 7), 1)], STOP_IDS)
    next(waiting)
    keys = weakref.ref(engine._cache.key_values.keys)
    monkeypatch.setattr(engine_module, "memory_bytes", lambda _: device_bytes)
    free_accelerator_memory()
    assert (keys() is None) == is_freed
    assert work(engine, None, (5, 6, 7)) == (3 if is_freed else 1)
