"""What one process must do with a bucket, after two have defended a model. Usage: MODEL RUN OUT"""

import sys

import numpy as np
import pytest
from etils import epath

import dtjax
from dtjax.runs.checkpoints import Checkpoints


def main(model, run, out):
    # An export finds the test beside its tokens.
    for tokens in (run, f"{run}/tokens.safetensors"):
        assert dtjax.run_export(model, tokens=tokens, out=out).measured

    # A save that was killed before its last file is passed over, and can be made again.
    folder = epath.Path("gs://bucket/killed")
    checkpoints = Checkpoints(folder)
    with checkpoints.writer() as writer:
        writer.save(np.array([1.0]), [[0.5]])
        writer.save(np.array([2.0]), [[0.5]] * 2)
    (folder / "2" / "commit_success.txt").unlink()
    assert checkpoints.latest(9) == 1
    with checkpoints.writer() as writer:
        writer.save(np.array([3.0]), [[0.5]] * 2)
    assert checkpoints.restore(checkpoints.latest(9), np.array([0.0]))[0] == [3.0]

    with pytest.raises(dtjax.DtjaxError, match=r"gs://absent/run.*access to the bucket"):
        dtjax.run_evaluate(model, out="gs://absent/run")
    with pytest.raises(dtjax.DtjaxError, match=r"gs://bucket/absent \(not found\)"):
        dtjax.run_export(model, tokens="gs://bucket/absent", out=out)


if __name__ == "__main__":
    main(*sys.argv[1:])
