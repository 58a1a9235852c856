import json

import pytest

from dtjax import ColumnSettings
from dtjax.base import progress
from dtjax.data.task_files import read_tasks


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(progress, "warn", messages.append)
    return messages


@pytest.fixture
def read(tmp_path):
    """Reads text, bytes or a list of JSON rows as a task file."""

    def read_file(content, name="a.jsonl", **columns):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_tasks(str(tmp_path / name), ColumnSettings(**columns))

    return read_file
