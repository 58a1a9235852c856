"""The CPU kernels against NumPy, plain JAX and transformers."""

import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from dtjax import DtjaxError, ModelSettings, run_export
from dtjax.checkpoint import language_model
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import open_model
from dtjax.engine import scheduler
from dtjax.engine.engine import Engine, Request
from dtjax.kernels import library
from dtjax.kernels.product import product, stack_panels
from dtjax.model.decoder import forward
from dtjax.runtime.packing import pack
from dtjax.train.batches import Example, pack_examples
from dtjax.train.labels import Label
from dtjax.train.loss import loss
from dtjax.train.step import mean_gradient
from tests import references
from tests.conftest import slow_except

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

MODELS = {
    "bfloat16 with a window": {
        "dtype": torch.bfloat16,
        "family": "mistral",
        "sliding_window": 21,
        "num_attention_heads": 6,
        "hidden_size": 36,
        "head_dim": 20,
    },
    "biases": {"family": "qwen2", "tie_word_embeddings": True, "vocab_size": 1021},
    "float16 without groups": {"dtype": torch.float16, "num_key_value_heads": 4},
}


@pytest.fixture(scope="module", params=slow_except(MODELS, "bfloat16 with a window"))
def models(request, tmp_path_factory):
    """One model with the kernels, in plain JAX, and in transformers."""
    folder = references.save_tiny_llama(tmp_path_factory.mktemp("model"), **MODELS[request.param])
    plain = LanguageModel(open_model(folder), ModelSettings(dtype="float32"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(language_model, "NARROWEST_FOR_KERNELS", 0)
        fast = LanguageModel(open_model(folder), ModelSettings(dtype="float32"))
    assert fast.params.panels
    assert not plain.params.panels
    return fast.params, plain.params, references.load_reference(folder)


def words(rng, length):
    return tuple(rng.integers(0, 1000, length).tolist())


def soft_tokens(params):
    return np.random.default_rng(1).normal(0, 0.3, (3, params.config.width)).astype(np.float32)


def conversations(rng):
    """Prompts that share a start, and have soft tokens at the front, in the middle or nowhere."""
    start = words(rng, 70)
    prompts = [(-1, -2, *start[:30]), (*start[:50], *words(rng, 9))]
    for _ in range(3):
        before = (*start[: rng.integers(40, 70)], *words(rng, 7), -1, *words(rng, 11))
        prompts += [(*before, *words(rng, length), -2, -3, 5) for length in (0, 19)]
    return prompts


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(11, 37, 29), (203, 530, 1100)])
def test_a_product_and_its_gradient_match_numpy(dtype, rows, outputs, inputs):
    assert library.has_kernels()
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(2, outputs, inputs)).astype(dtype)
    panels = jnp.asarray(stack_panels(matrices))
    x = rng.normal(size=(rows, inputs)).astype(np.float32)
    d_y = rng.normal(size=(rows, outputs)).astype(np.float32)
    x[[0, 4]] = d_y[[4, -1]] = 0
    x[2, :-1] = 0
    y, pull_back = jax.vjp(lambda x: product(x, panels, jnp.int32(1), outputs, False), x)
    exact = matrices[1].astype(np.float64)
    np.testing.assert_allclose(y, x @ exact.T, atol=3e-4)
    np.testing.assert_allclose(pull_back(d_y)[0], d_y @ exact, atol=3e-4)
    # A row's result does not depend on its batch, to the last bit.
    np.testing.assert_array_equal(product(x[5:6], panels, jnp.int32(1), outputs, False)[0], y[5])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(31, 37, 29), (203, 530, 1100)])
def test_int16_errs_less_than_bfloat16_at_any_scale(dtype, rows, outputs, inputs):
    assert library.has_kernels()
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(outputs, inputs)).astype(dtype)
    matrix[3] = 0
    panels = jnp.asarray(stack_panels([matrix]))
    scales = np.geomspace(1e-12, 1e12, rows, dtype=np.float32)[:, None]
    x = rng.standard_normal((rows, inputs), np.float32) * scales
    d_y = rng.standard_normal((rows, outputs), np.float32) * scales
    x[1] = matrix[0]  # the largest sum of integers
    x[2, :-1] = 0  # the largest integer
    x[5, 7] *= 1000  # real models have such outliers
    y, pull_back = jax.vjp(lambda x: product(x, panels, jnp.int32(0), outputs, True), x)
    exact = matrix.astype(np.float64)
    for found, expected in ((y, x @ exact.T), (pull_back(d_y)[0], d_y @ exact)):
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert 1e-5 < errors.max() < 5e-4  # rounding x alone to bfloat16 gives 1.6e-3


def test_int16_is_chosen_recorded_and_close_to_float32(tiny, monkeypatch):
    with pytest.raises(DtjaxError, match="int16 needs the CPU kernels"):
        LanguageModel(open_model(tiny), ModelSettings(dtype="int16"))
    monkeypatch.setattr(language_model, "NARROWEST_FOR_KERNELS", 0)
    rounded, exact, default = (
        LanguageModel(open_model(tiny), ModelSettings(dtype=dtype))
        for dtype in ("int16", "float32", None)
    )
    assert default.config == (rounded if library.is_int16_faster() else exact).config
    assert rounded.config.compute_type == "int16"
    assert rounded.identity != exact.identity
    (packed,) = pack([words(np.random.default_rng(0), 60)], exact.placement.plan)
    found, expected = (
        forward(model.params, soft_tokens(model), packed.batch)[0, packed.places[0]]
        for model in (rounded, exact)
    )
    assert 0 < np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


def test_an_export_cannot_be_stored_as_int16(tiny, tmp_path):
    with pytest.raises(DtjaxError, match="cannot be stored as int16"):
        run_export(tiny, tokens="unread", out=tmp_path, running=ModelSettings(dtype="int16"))


def test_int16_keeps_what_is_not_finite():
    assert library.has_kernels()
    panels = jnp.asarray(stack_panels([np.ones((16, 32), np.float32)]))
    x = np.ones((40, 32), np.float32)
    x[[0, 1], 3] = np.nan, np.inf
    finite = np.isfinite(product(x, panels, jnp.int32(0), 16, True))
    assert not finite[:2].any()
    assert finite[2:].all()


def test_logits_match_transformers(models):
    fast, _, reference = models
    rng = np.random.default_rng(0)
    start = words(rng, 60)
    prompts = [(*start[:length], *words(rng, 25)) for length in (0, 40, 60)]
    (packed,) = pack(prompts, fast.placement.plan)
    logits = np.asarray(forward(fast, soft_tokens(fast), packed.batch))[0]
    for index, places in packed.places.items():
        expected = reference(torch.tensor([prompts[index]])).logits[0]
        np.testing.assert_allclose(logits[places], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("temperature", slow_except([0.0, 0.7], 0.7))
def test_answers_match_plain_jax_with_and_without_drafts(models, temperature, monkeypatch):
    fast, plain, _ = models
    prompts = conversations(np.random.default_rng(0))
    requests = [Request(p, 9 + 3 * n, None, temperature, n) for n, p in enumerate(prompts)]

    def answers(engine):
        rises = []
        done = engine.generate(soft_tokens(fast), requests, [1001], on_progress=rises.append)
        return {completion.index: completion.ids for completion in done}, len(rises)

    expected, _ = answers(Engine(plain))
    engine = Engine(fast)
    first, steps_without_drafts = answers(engine)
    assert engine.tokens_computed <= engine.tokens_distinct + 2 * len(requests)
    monkeypatch.setattr(scheduler, "_LEAST_BYTES_FOR_DRAFTS", 0)
    second, steps_with_drafts = answers(engine)
    assert first == second == expected
    assert steps_with_drafts < steps_without_drafts


def test_the_gradient_matches_plain_jax_and_a_frozen_start_is_computed_once(models):
    fast, plain, _ = models
    rng = np.random.default_rng(0)
    examples = [Example(prompt, Label.certain(words(rng, 6))) for prompt in conversations(rng)]
    batches = [pack_examples(examples, plain.placement.plan)]
    tokens = soft_tokens(fast)[None]
    expected_loss, expected = mean_gradient(tokens, plain, batches)

    def check(**options):
        losses, gradients = mean_gradient(tokens, fast, batches, **options)
        np.testing.assert_allclose(losses, expected_loss, rtol=1e-5)
        np.testing.assert_allclose(gradients, expected, atol=1e-4 * np.abs(expected).max())

    engine = Engine(fast)
    check(engine=engine)
    check(engine=engine)
    assert 70 < engine.tokens_computed == engine.tokens_distinct < 130
    check(loss=lambda *arguments: loss(*arguments))  # a user's loss gets whole rows, under vmap


def test_starts_are_read_afresh_when_they_lie_in_half_empty_pages(models):
    fast, _, _ = models
    start = words(np.random.default_rng(0), 40)
    engine = Engine(fast, cache_slots=8 * 16)
    for length in range(1, 8):
        engine.read([start[:length]])
    cache, (slots, _) = engine.read([start, start[:20]])
    fresh, (fresh_slots,) = Engine(fast, cache_slots=8 * 16).read([start])
    np.testing.assert_allclose(
        cache.keys[..., slots, :], fresh.keys[..., fresh_slots, :], atol=1e-4
    )


def test_tokens_that_are_not_finite_are_refused(models):
    fast, _, _ = models
    with pytest.raises(Exception, match="not finite"):
        list(Engine(fast).generate(soft_tokens(fast) * np.nan, [Request((4, -1, 5), 2)], [1001]))


def test_without_a_compiler_plain_jax_runs(tiny, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    for name in ("_can_load", "_library"):
        monkeypatch.setattr(library, name, getattr(library, name).__wrapped__)
    monkeypatch.setattr(language_model, "NARROWEST_FOR_KERNELS", 0)
    assert not LanguageModel(open_model(tiny), ModelSettings(dtype="float32")).placement.kernels
    assert "install g++" in " ".join(capsys.readouterr().err.split())
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("DTJAX_KERNELS", "0")
    assert not library.has_kernels()


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 16], ids=["NEON", "AVX-512"])
def test_the_vector_widths_of_other_processors(lanes):
    environment = os.environ | {"CXX": f"c++ -DDTJAX_LANES={lanes}", "DTJAX_SLOW_TESTS": ""}
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], env=environment, check=True)
