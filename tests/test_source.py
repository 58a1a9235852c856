import ast
import subprocess
import sys

import dtjax
from tests.references import ROOT


def test_the_source_has_no_assert_which_python_o_would_remove():
    paths = [path for folder in ("dtjax", "launch") for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 50
    for path in paths:
        nodes = ast.walk(ast.parse(path.read_bytes()))
        assert not any(isinstance(node, ast.Assert) for node in nodes), path


def test_the_import_and_the_help_do_not_wait_for_jax():
    command = [sys.executable, "-X", "importtime", "-m", "dtjax", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "dtjax" in imported
    assert "jax" not in imported


def test_every_public_name_can_be_imported():
    assert {"Reply", "Sample"} <= set(dtjax.__all__) <= set(dir(dtjax))
    assert all(getattr(dtjax, name).__name__ == name for name in dtjax.__all__)
