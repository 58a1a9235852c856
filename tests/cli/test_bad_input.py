"""Each mistake gets one line and status 2, before any weights load, and harms no earlier result."""

import json
import pathlib
import shutil

import filelock
import numpy as np
import pytest

from dtjax import Tokens
from dtjax.checkpoint import language_model
from dtjax.cli.main import main
from tests import references


@pytest.fixture(scope="module")
def place(tiny, other_tiny, tiny_tokens, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    (folder / "tiny").symlink_to(tiny)
    (folder / "other").symlink_to(other_tiny)
    shutil.copy(tiny_tokens, folder / "tokens")
    (folder / "cut").write_bytes(pathlib.Path(tiny_tokens).read_bytes()[:-9])
    Tokens(np.ones((5, 7))).save(folder / "narrow")
    shutil.copytree(tiny, folder / "pickled", ignore=shutil.ignore_patterns("*safetensors*"))
    (folder / "pickled" / "pytorch_model.bin").write_bytes(b"never read")
    for shard in shutil.copytree(tiny, folder / "damaged").glob("*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:200])
    (folder / "gpt2").mkdir()
    (folder / "gpt2" / "config.json").write_text('{"model_type": "gpt2"}')
    alien = references.tiny_tokenizer([str(n**3) for n in range(3000)])
    references.save_tiny_llama(folder / "alien", tokenizer=alien)
    rows = [{"instruction": "Sum.", "input": "1"}, {"instruction": "Sum.", "input": "7 " * 3000}]
    (folder / "long.json").write_text(json.dumps(rows))
    (folder / "one.json").write_text(json.dumps(rows[:1]))
    (folder / "empty.csv").touch()
    assert (
        main(["transfer", "--model", tiny, "--tokens", tiny_tokens, "--out", f"{folder}/run"]) == 0
    )
    return folder


@pytest.fixture
def refuse(place, monkeypatch, capsys):
    def snapshot():
        return {p: p.read_bytes() for p in place.rglob("*") if p.is_file() and p.name != ".lock"}

    def run(line):
        before = snapshot()
        name, *rest = line.split()
        assert main([name, *([] if name == "generate" else ["--out=run"]), *rest]) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n"), "; " in err) == ("", 1, True)
        assert snapshot() == before
        return err

    monkeypatch.chdir(place)
    monkeypatch.setattr(language_model, "load_params", None)
    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("defnd", "no command 'defnd'"),
        ("defend --step 3", "did you mean --steps"),
        ("defend --steps many", "--steps"),
        ("defend --steps -1", "from 0 to 1000000"),
        ("defend --num_tokens 65", "from 1 to 64"),
        ("defend --max_asr nan", "from 0 to 100"),
        ("defend --anchors few", "'all' or a whole number"),
        ("defend --flagfile absent", "flagfile"),
        ("adapt --model tiny --seeds 0,x", "--seeds"),
        ("adapt --model tiny --seeds 1,1", "repeats a value"),
        ("study --model tiny --source other --starts warm", "choose from transferred"),
        ("study --model tiny --source other --checkpoints 99", "go past --steps"),
        ("study --model tiny --source other --sentences empty.csv", "give StruQ's config.py"),
        ("study --model tiny --source other --tasks pinned:absent", "no file is pinned"),
        ("study --model other --source tiny --tokens tokens --num_tokens 3", "3 and 5 tokens"),
        ("evaluate --model tiny --mesh rows=2", "name each axis at most once"),
        ("evaluate --model tiny --mesh data=2,data=2", "name each axis at most once"),
        ("evaluate --model tiny --mesh data=999", "asks for 999 devices"),
        ("evaluate --model tiny --num_processes 2", "go together"),
        ("evaluate --model tiny --topology v4-8", "add --dry_run"),
        ("evaluate --model tiny --dry_run --topology v9", "choose from v4-8"),
        ("defend stray", "belongs to no flag"),
        ("transfer --model tiny", "needs --tokens"),
        ("evaluate --model ./no/such/folder", "not a folder"),
        ("evaluate --model gpt2", "'gpt2' model"),
        ("evaluate --model pickled", "never unpickles"),
        ("evaluate --model damaged", "download it again"),
        ("evaluate --model tiny --tokens absent", "cannot read the tokens file"),
        ("evaluate --model tiny --tokens cut", "truncated"),
        ("evaluate --model tiny --tokens narrow", "width 7"),
        ("evaluate --model other --tokens tokens", "for another model"),
        ("evaluate --model tiny --layout chatml", "no <|im_end|> token"),
        ("evaluate --model tiny --suite given", "no row with an injection"),
        ("transfer --model tiny --tokens tokens --source other", "for another model"),
        ("transfer --model tiny --tokens narrow", "name it with --source"),
        ("transfer --model alien --tokens tokens", "unrelated vocabularies"),
        ("transfer --model other --tokens tokens --norm native", "--native_tokens"),
        ("adapt --model tiny --teacher alien", "differ in vocabulary"),
        ("evaluate --model tiny --tasks empty.csv", "holds no tasks"),
        ("evaluate --model tiny --tasks long.json", "1 of 2 rows is longer than"),
        ("defend --model tiny --tasks one.json", "at least 40 tasks"),
        (f"generate --model tiny --instruction a --input {'7,' * 3000}", "longer than"),
        ("evaluate --model other", "holds a run of another model"),
        ("evaluate --model tiny --out gpt2", "not a dtjax run"),
        ("evaluate --model tiny --out cut/below", "cannot write"),
        ("evaluate --model tiny --out cut", "cannot write"),
    ],
    ids=lambda text: text[:60],
)
def test_mistakes(refuse, line, message):
    assert message in refuse(line)


def test_a_folder_in_use_is_refused(refuse, place):
    with filelock.FileLock(place / "run" / ".lock"):
        assert "another dtjax is using" in refuse("evaluate --model tiny")
