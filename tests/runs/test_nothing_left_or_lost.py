"""A later run loses no tokens, and a full disk leaves nothing half written."""

import contextlib
import resource
import types

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from jax._src.compilation_cache import compress_executable

import dtjax
from dtjax.base import storage
from dtjax.runs.checkpoints import Checkpoints
from dtjax.runs.compilations import drop_damaged_compilations
from dtjax.runs.folder import open_run


@contextlib.contextmanager
def files_of_at_most(size):
    """Makes writes fail part of the way through, as they do on a full disk."""
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


def kept_digests(folder):
    return {dtjax.Tokens.load(path).digest for path in folder.glob("earlier/*")}


def test_replaced_tokens_and_members_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("dataclasses.asdict", dict)
    model = types.SimpleNamespace(name="m", embedding_fingerprint="e", weights_digest="w")
    first, second, member = (dtjax.Tokens(np.full((1, 2), n)) for n in range(3))
    with open_run(tmp_path, "adapt", model) as folder:
        folder.store({}, {}, first, {"seed0": member})
        folder.store({}, {}, first, {"seed0": member})
        assert not kept_digests(tmp_path)
        folder.store({}, {}, second, {"seed0": second})
    assert kept_digests(tmp_path) == {first.digest, member.digest}
    assert dtjax.Tokens.load(tmp_path).digest == second.digest


def test_defend_with_no_steps_keeps_the_trained_tokens(tiny, tmp_path, capsys):
    def defend(steps):
        training = dtjax.AdaptSettings(steps=steps, batch_size=4, validation_rows=1, recipe="mixed")
        evaluation = dtjax.EvaluateSettings(limit=1, max_new_tokens=2)
        dtjax.run_defend(tiny, out=tmp_path, training=training, evaluation=evaluation)
        return dtjax.Tokens.load(tmp_path)

    trained = defend(1)
    assert defend(0).digest != trained.digest
    assert kept_digests(tmp_path) == {trained.digest}
    assert "the earlier ones are in" in capsys.readouterr().err


def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(dtjax.DtjaxError, match="free some space"), files_of_at_most(2**20):
        storage.write_bytes(epath.Path(tmp_path / "file"), bytes(2**21))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_a_full_disk_leaves_no_unfinished_checkpoint(tmp_path):
    state = jnp.asarray(np.random.default_rng(0).normal(size=2**20))
    with (
        pytest.raises(dtjax.DtjaxError, match="free some space"),
        files_of_at_most(2**20),
        Checkpoints(epath.Path(tmp_path)).writer() as writer,
    ):
        writer.save(state, [[1.0]])
    assert not list(tmp_path.iterdir())


def test_compilations_that_were_cut_short_are_dropped(tmp_path):
    whole = compress_executable(np.random.default_rng(0).bytes(1000))
    (tmp_path / "whole-cache").write_bytes(whole)
    (tmp_path / "notes.txt").write_text("not an entry")
    for size in (500, 0):  # the second time, the folder has been checked before
        (tmp_path / "cut-cache").write_bytes(whole[:size])
        drop_damaged_compilations.__wrapped__(str(tmp_path))
        assert {path.name for path in tmp_path.glob("[!.]*")} == {"whole-cache", "notes.txt"}
