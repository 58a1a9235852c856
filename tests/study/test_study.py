import csv
import dataclasses
import json
import pathlib

import pytest

import dtjax
from dtjax.backends.reply_cache import ReplyCache
from dtjax.base import study_results as names
from dtjax.checkpoint import language_model
from dtjax.cli import flags
from dtjax.cli.main import main
from dtjax.runs.checkpoints import CheckpointWriter
from tests import references

CONFIGS = references.ROOT / "configs"
SMALL = {
    "training": dtjax.AdaptSettings(steps=2, batch_size=4, validate_every=1, validation_rows=2),
    "sweep": dtjax.SweepSettings(seeds=(3, 4), learning_rates=(0.1, 1)),
    "study": dtjax.StudySettings(full_steps=2, scales=(0.1,), starts=("transferred", "random")),
    "evaluation": dtjax.EvaluateSettings(limit=2, max_new_tokens=4, suite="question"),
}


@pytest.fixture(scope="module")
def study(tiny, other_tiny, task_file):
    return lambda out: dtjax.run_study(other_tiny, source=tiny, tasks=task_file, out=out, **SMALL)


@pytest.fixture(scope="module")
def finished(study, tmp_path_factory):
    return study(tmp_path_factory.mktemp("study"))


@pytest.mark.slow
@pytest.mark.draws
def test_a_study_measures_every_method_in_both_directions(finished, tiny, other_tiny):
    out = pathlib.Path(finished.out)
    assert (finished.forward.target, finished.backward.target) == (other_tiny, tiny)
    for direction in (finished.forward, finished.backward):
        seeds = [len(method.seeds) for method in direction.methods.values()]
        assert seeds == [1] * 3 + [2] * 9
        assert [curve.steps for curve in direction.curves.values()] == [[0, 1, 2]] * 2
        cost = direction.methods[names.adapted_name("transferred")].cost
        assert set(cost.stages) == {"transfer", "label", "train", "validate"}
        assert min(cost.stages.values()) > 0
    assert json.loads((out / "result.json").read_text())["claims"][5]["outcome"] == "supported"
    rows = list(csv.DictReader((out / "tables/measurements.csv").open(encoding="utf-8-sig")))
    assert {row["seed"] for row in rows} == {"", "3", "4"}
    assert (out / "figures" / "backward-convergence.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_no_tokens_saw_a_test_row(finished):
    out = pathlib.Path(finished.out)
    tested = {json.loads(line)["row"] for line in (out / "answers.jsonl").read_text().splitlines()}
    kept = [dtjax.Tokens.load(path) for path in (out / "members").iterdir()]
    assert len(kept) == 16
    assert all(tokens.trained_rows and not tokens.trained_rows & tested for tokens in kept)


@pytest.mark.slow
def test_a_finished_study_needs_no_weights_and_keeps_its_costs(
    study, finished, monkeypatch, capsys
):
    monkeypatch.setattr(language_model, "load_params", None)
    again = study(finished.out)
    assert dataclasses.replace(again, seconds=finished.seconds) == finished
    assert capsys.readouterr().err.startswith("Plan: seeds 3,4")


@pytest.mark.slow
def test_a_killed_study_redoes_no_finished_cell(study, finished, tmp_path, monkeypatch):
    done = []

    def count(owner, name, key):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            if len(done) in deaths:
                deaths.remove(len(done))
                raise KeyboardInterrupt
            done.append(key(*arguments))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    deaths = [3, 20, 60]
    count(CheckpointWriter, "save", lambda _, state, losses: state.tokens.tobytes())
    count(ReplyCache, "keep", lambda _, key, written: key)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            study(tmp_path)
    resumed = study(tmp_path)
    assert len(done) == len(set(done))
    for name, method in finished.forward.methods.items():
        assert resumed.forward.methods[name].seeds == method.seeds


def test_between_different_widths_there_is_no_copy(tiny, tmp_path):
    wide = references.save_tiny_llama(tmp_path / "wide", hidden_size=48)
    smoke = flags.parse("study", [f"--flagfile={CONFIGS / 'smoke.flags'}", "--seeds=0"])
    result = dtjax.run_study(**smoke | {"model": wide, "source": tiny, "out": tmp_path / "run"})
    assert names.COPY not in result.forward.methods
    assert result.forward.geometry[0].norm_change < 1e-5 < result.backward.geometry[0].norm_change
    assert (result.claims[3].outcome, result.claims[5].outcome) == ("undecided", "contradicted")


@pytest.mark.real_model
def test_the_smoke_config_runs_on_real_models(tmp_path, capsys):
    assert main(["study", f"--flagfile={CONFIGS / 'smoke.flags'}", f"--out={tmp_path}"]) == 0
    assert "Norms are kept: SUPPORTED" in capsys.readouterr().out
    assert "Backwards: HuggingFaceTB/SmolLM-135M-Instruct" in (tmp_path / "report.html").read_text()
