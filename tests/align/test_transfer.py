import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import scipy.linalg
import tokenizers
import transformers

import dtjax
from dtjax.align.anchors import match_anchors
from dtjax.align.maps import fit_map, move_rows
from dtjax.backends.chat_model import Request
from dtjax.checkpoint.reader import EMBEDDING, Checkpoint
from dtjax.data.builtin import builtin_tasks
from dtjax.evaluate.bench import local_model
from dtjax.runtime.sharding import Placement, place
from dtjax.train.start import random_start
from tests import references
from tests.conftest import open_float32


def moved(model, tokens, out, native=None, **settings):
    transfer = dtjax.TransferSettings(**settings)
    result = dtjax.run_transfer(
        model, tokens=tokens, native_tokens=native, out=out, transfer=transfer
    )
    return dtjax.Tokens.load(out), result.alignment


def test_a_rotated_twin_answers_alike_with_transferred_tokens_only(smol_target, tmp_path):
    twin = references.save_rotated_twin(references.SMOL, tmp_path / "twin")
    values = random_start(smol_target.model.checkpoint, dtjax.AdaptSettings())
    tokens, twin_target = dtjax.Tokens(values, references.SMOL), open_float32(twin)
    requests = [Request(task, 16) for task in builtin_tasks()[::125]]

    def answers(target, tokens):
        return local_model(target, tokens.values).generate(requests)

    transferred, _ = moved(twin, tokens, tmp_path / "procrustes")
    copied, _ = moved(twin, tokens, tmp_path / "copy", method="copy")
    expected = answers(smol_target, tokens)
    assert answers(twin_target, transferred) == expected
    assert sum(a != b for a, b in zip(answers(twin_target, copied), expected, strict=True)) >= 4
    np.testing.assert_allclose(transferred.norms, tokens.norms, rtol=1e-5)


@pytest.mark.parametrize("anchors", [None, 300])
def test_agrees_with_scipy_on_stored_tables(tiny, other_tiny, tiny_tokens, tmp_path, anchors):
    # Ids 256 onward are the merges, in order; the last 18 rows are padding.
    ids = np.arange(256, 556) if anchors else np.arange(1006)
    x, y = (Checkpoint(model).embedding_rows(ids).astype(float) for model in (tiny, other_tiny))
    expected = dtjax.Tokens.load(tiny_tokens).values @ scipy.linalg.orthogonal_procrustes(x, y)[0]
    tokens, alignment = moved(other_tiny, tiny_tokens, tmp_path, anchors=anchors)
    np.testing.assert_allclose(tokens.values, expected, atol=5e-3)
    assert alignment.anchors == len(ids)


def test_norm_modes(tiny_tokens, tmp_path):
    narrow = references.save_tiny_llama(tmp_path / "narrow", hidden_size=16)
    norms = dtjax.Tokens.load(tiny_tokens).norms
    native = dtjax.Tokens(np.arange(80).reshape(5, 16))
    plain, source, like_native = (
        moved(narrow, tiny_tokens, tmp_path / norm, native, norm=norm)[0].norms
        for norm in ("none", "source", "native")
    )
    assert (plain < 0.99 * norms).all()
    np.testing.assert_allclose([source, like_native], [norms, native.norms], rtol=1e-6)


def test_anchors_match_by_text_and_skip_untrained_rows(tiny, tiny_tokens, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "renumbered")
    raw = json.loads((folder / "tokenizer.json").read_text())
    raw["model"]["vocab"] = {text: 999 - id_ for text, id_ in raw["model"]["vocab"].items()}
    raw["added_tokens"][-1]["content"] = "<renamed>"
    (folder / "tokenizer.json").write_text(json.dumps(raw))
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shard = folder / index["weight_map"][EMBEDDING]
    tensors = safetensors.numpy.load_file(shard)
    tensors[EMBEDDING][:1000] = tensors[EMBEDDING][999::-1].copy()
    tensors[EMBEDDING][1000:1003] = 1e-21
    safetensors.numpy.save_file(tensors, shard)

    assert len(match_anchors(Checkpoint(tiny), Checkpoint(str(folder))).source_ids) == 1005
    custom = dtjax.run_transfer(
        folder, tokens=tiny_tokens, out=tmp_path / "custom", align=dtjax.procrustes
    )
    assert custom.alignment.anchors == 1002
    tokens, alignment = moved(folder, tiny_tokens, tmp_path / "out")
    assert alignment.anchors == 1002
    np.testing.assert_allclose(tokens.values, dtjax.Tokens.load(tiny_tokens).values, atol=1e-3)


def test_anchors_match_by_text_across_tokenizers_and_widths(tiny, tiny_tokens, tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, show_progress=False)
    core.train_from_iterator([task.input for task in builtin_tasks()], trainer)
    metaspace = transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")
    wide = references.save_tiny_llama(tmp_path / "wide", tokenizer=metaspace, hidden_size=48)
    anchors = match_anchors(Checkpoint(tiny), Checkpoint(wide))
    byte_level = references.tiny_tokenizer()
    assert [byte_level.decode([i]) for i in anchors.source_ids] == [
        core.id_to_token(i).replace("\u2581", " ") for i in anchors.target_ids
    ]
    moved = dtjax.run_transfer(wide, tokens=tiny_tokens, out=tmp_path / "out").alignment
    assert 0.4 < moved.overlap < 0.7
    assert moved.target_norms == pytest.approx(moved.source_norms, rel=1e-5)


def test_eigenvalues_and_either_svd_give_the_same_map(tiny_target, other_tiny, monkeypatch):
    pair, placement = (
        (tiny_target.model.checkpoint, Checkpoint(other_tiny)),
        tiny_target.model.placement,
    )
    by_eigh, _ = fit_map(*pair, match_anchors(*pair), placement)
    monkeypatch.setattr("dtjax.align.maps.nearest_orthogonal_by_eigh", lambda gram: None)
    on_device, _ = fit_map(*pair, match_anchors(*pair), placement)
    np.testing.assert_allclose(by_eigh, on_device, atol=1e-4)
    monkeypatch.setattr(Placement, "plan", dataclasses.replace(placement.plan, svd_on_host=True))
    np.testing.assert_allclose(
        fit_map(*pair, match_anchors(*pair), placement)[0], on_device, atol=1e-4
    )


@pytest.mark.parametrize("count", [None, 5], ids=["tridiagonal", "svd"])
def test_moved_rows_are_those_of_the_whole_map(tiny_target, other_tiny, count):
    pair = tiny_target.model.checkpoint, Checkpoint(other_tiny)
    arguments = (*pair, match_anchors(*pair, count), tiny_target.model.placement)
    matrix, num_anchors = fit_map(*arguments)
    moved, num_used = move_rows(np.eye(len(matrix))[:3], *arguments)
    np.testing.assert_allclose(moved, matrix[:3], atol=1e-6)
    assert num_used == num_anchors


@pytest.mark.real_model
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_smol_tables_give_scipys_map_whichever_type_the_device_prefers(dtype, monkeypatch):
    pair = Checkpoint(references.SMOL.removesuffix("-Instruct")), Checkpoint(references.SMOL)
    anchors = match_anchors(*pair, 10_000)
    x = pair[0].embedding_rows(anchors.source_ids).astype(float)
    y = pair[1].embedding_rows(anchors.target_ids).astype(float)
    assert np.linalg.cond(x.T @ y) > 5000
    placement = place(None, pair[1].config)
    monkeypatch.setattr("dtjax.align.maps.default_dtype", lambda device, width: dtype)
    monkeypatch.setattr("dtjax.align.maps.nearest_orthogonal", None)  # no SVD is needed
    matrix, _ = fit_map(*pair, anchors, placement)
    np.testing.assert_allclose(matrix, scipy.linalg.orthogonal_procrustes(x, y)[0], atol=1e-4)


def test_too_few_anchors_still_give_a_rotation(tiny_target, other_tiny):
    pair = tiny_target.model.checkpoint, Checkpoint(other_tiny)
    matrix, _ = fit_map(*pair, match_anchors(*pair, 5), tiny_target.model.placement)
    np.testing.assert_allclose(matrix.T @ matrix, np.eye(len(matrix)), atol=1e-5)


def test_a_float32_table_is_never_rounded_to_bfloat16(tiny_target, other_tiny, monkeypatch):
    pair = tiny_target.model.checkpoint, Checkpoint(other_tiny)
    arguments = (*pair, match_anchors(*pair), tiny_target.model.placement)
    expected, _ = fit_map(*arguments)
    monkeypatch.setattr("dtjax.align.maps.default_dtype", lambda device, width: "bfloat16")
    np.testing.assert_array_equal(fit_map(*arguments)[0], expected)
