"""The report of each kind of scripted result, written once for a file of tests."""

import functools

import pytest

from dtjax.report.files import report_files
from dtjax.runs.answers import masked
from tests.report import scripted


def write_report(folder, result, answers):
    hidden = {name: list(masked(lines, [scripted.SECRET])) for name, lines in answers.items()}
    for name, content in report_files(result, {"": hidden}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Returns the folder with the report of a key of `scripted.KINDS`."""
    return functools.cache(
        lambda kind: write_report(tmp_path_factory.mktemp(kind), *scripted.KINDS[kind]())
    )
