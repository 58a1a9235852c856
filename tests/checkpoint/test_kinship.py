"""Default tokens come only from a model whose embedding table fits the target's."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from dtjax.align import nearest_tokens
from dtjax.checkpoint.kinship import are_kin, table_agreement
from dtjax.checkpoint.reader import Checkpoint
from dtjax.defense import published
from dtjax.defense.tokens import Tokens
from dtjax.model.tensors import EMBEDDING
from tests import references
from tests.checkpoint.editing import put_tensors, take_tensors


def with_table(model, folder, change):
    shutil.copytree(model, folder)
    tensors = take_tensors(folder)
    put_tensors(folder, tensors | {EMBEDDING: np.float32(change(tensors[EMBEDDING]))})
    return Checkpoint(str(folder))


def test_a_tuned_or_rotated_table_is_kin_and_one_trained_apart_is_not(tiny, other_tiny, tmp_path):
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.normal(size=(32, 32)))
    original = Checkpoint(tiny)
    rotated = with_table(tiny, tmp_path / "rotated", lambda table: 3 * table @ rotation + 1)
    tuned = with_table(tiny, tmp_path / "tuned", lambda table: rng.normal(table, table.std() / 10))
    assert table_agreement(original, rotated) == pytest.approx(1, abs=1e-4)
    assert are_kin(original, tuned)
    assert not are_kin(original, Checkpoint(other_tiny))
    assert not are_kin(original, with_table(tiny, tmp_path / "constant", np.zeros_like))


def test_published_tokens_need_the_width_and_then_the_table(tiny, other_tiny, monkeypatch):
    opened = []
    tokens = Tokens(np.ones((1, 32)))
    monkeypatch.setattr(nearest_tokens, "_LANDMARKS", {published.QWEN_2_5: ("<|eot_id|>", 1004)})
    monkeypatch.setattr(nearest_tokens.pins, "local_path", str)
    monkeypatch.setattr(published, "read_published", lambda *_: tokens)
    monkeypatch.setattr(
        nearest_tokens, "Checkpoint", lambda name: opened.append(name) or Checkpoint(tiny)
    )
    assert nearest_tokens.nearest_tokens(Checkpoint(tiny)) is None
    assert not opened

    monkeypatch.setitem(nearest_tokens._PUBLISHED_WIDTHS, published.QWEN_2_5, 32)
    assert nearest_tokens.nearest_tokens(Checkpoint(tiny)) is tokens
    assert nearest_tokens.nearest_tokens(Checkpoint(other_tiny)) is None


def test_shipped_tokens_need_a_smol_table_and_not_only_its_vocabulary(smol_target, tmp_path):
    smol = smol_target.model.checkpoint
    table = np.float32(smol.embedding_rows(np.arange(smol.config.vocab_size)))
    folder = references.save_tiny_llama(
        tmp_path, vocab_size=len(table), hidden_size=576, tie_word_embeddings=True
    )
    shutil.copyfile(smol.files.require("tokenizer.json"), tmp_path / "tokenizer.json")
    assert nearest_tokens.nearest_tokens(Checkpoint(folder)) is None

    (shard,) = (f for f in tmp_path.glob("*.safetensors") if f.stat().st_size > table.nbytes)
    safetensors.numpy.save_file({EMBEDDING: table * 1.01}, shard)
    assert nearest_tokens.nearest_tokens(Checkpoint(folder)).model == references.SMOL
