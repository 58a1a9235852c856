import ast

from tests.references import ROOT


def test_the_source_has_no_assert_which_python_o_would_remove():
    paths = [path for folder in ("dtjax", "launch") for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 50
    for path in paths:
        nodes = ast.walk(ast.parse(path.read_bytes()))
        assert not any(isinstance(node, ast.Assert) for node in nodes), path
