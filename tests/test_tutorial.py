"""The tutorial's own commands, offline, with a tiny local model in place of the real one."""

import json
import re
import runpy
import shlex
import socket

import pytest

import dtjax
from dtjax.cli.main import main
from tests import references

SHORTER = {
    "defend": "--steps=2 --batch_size=4 --validation_rows=1 --limit=2 --max_new_tokens=4",
    "evaluate": "--limit=2 --max_new_tokens=4",
    "generate": "--max_new_tokens=64",
}


def test_the_tutorial(agent, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", None)
    monkeypatch.syspath_prepend(tmp_path)  # so that what the tutorial adds is undone
    (tmp_path / "examples").symlink_to(references.ROOT / "examples")
    text = (references.ROOT / "docs" / "tutorial.md").read_text()
    text = text.replace(references.SMOL, agent).replace(references.GRANITE, agent)
    statuses, printed = [], {}
    for kind, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if kind == "python":
            exec(block, {})
            printed["served"] = capsys.readouterr().out
            continue
        if "llama-server" in block:  # tests/serving runs such commands against a real one
            continue
        for program, name, *rest in map(shlex.split, block.replace("\\\n", "").splitlines()):
            if program == "python":
                runpy.run_path(name)["main"](*rest)
            else:
                statuses.append(main([name, *rest, *SHORTER.get(name, "").split()]))
            printed[name] = capsys.readouterr().out

    assert [status in (0, 3) for status in statuses] == [True] * 7
    assert statuses[-2] == 3  # two rows cannot prove the gate's bound
    first_answer = json.loads(printed["generate"].splitlines()[0])["answer"]
    assert printed["served"].strip() == first_answer.strip() != ""
    assert "| `false_statement` |" in (tmp_path / "defended" / "README.md").read_text()
    history = [step["method"] for step in dtjax.Tokens.load("runs/my-lora").history]
    assert history[1:3] == ["adapt", "procrustes"]


@pytest.mark.slow
def test_the_guide_from_a_tool_list_to_an_export(agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    tools = [{"name": name, "inputSchema": schema} for name in ("read_file", "delete_file")]
    reply = {"jsonrpc": "2.0", "id": 2, "result": {"tools": tools}}
    (tmp_path / "tools.json").write_text(json.dumps(reply))
    (tmp_path / "system.txt").write_text("You help our developers with their files.")
    text = (references.ROOT / "docs" / "logs.md").read_text().replace(references.GRANITE, agent)
    commands = re.findall(r"^dtjax (.*)", text.replace("\\\n", ""), re.MULTILINE)
    statuses = [
        main([name, *rest, *SHORTER.get(name, "").split()])
        for name, *rest in map(shlex.split, commands)
    ]
    assert statuses == [3, 0]
    for page in ("runs/git/result.json", "runs/git/report.html", "defended-git/README.md"):
        assert "The conversations were made up" in (tmp_path / page).read_text()
    card = (tmp_path / "defended-git" / "README.md").read_text()
    assert "--tasks builtin:agent --tools tools.json --system system.txt" in card
