"""Replaces results in gs://bucket, which must be an emulator's."""

import pytest

from dtjax.base.errors import DtjaxError
from dtjax.runs.answers import answer_files, read_answers
from dtjax.runs.folder import open_run
from tests.runs.test_answers import record
from tests.runs.test_replacement import MODEL, check_every_stop, store

if __name__ == "__main__":
    check_every_stop("gs://bucket/stops", is_killed=True, stride=4)
    store("gs://bucket/run", 1, "evaluate", answer_files([record()]))
    assert list(read_answers("gs://bucket/run")) == [record()]
    for given in ("gs://bucket/run/", "gs://bucket/run//answers.jsonl"):
        with pytest.raises(DtjaxError, match="would replace it"):
            open_run("gs://bucket/run", "evaluate", MODEL, inputs=[given]).__enter__()
