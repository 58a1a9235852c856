"""Brings a job's --out to this machine."""

import tarfile
import tempfile
from pathlib import Path

from launch.messages import say
from launch.tpu import Tpu
from launch.workers import Workers


def fetch(tpu: Tpu, out: str) -> None:
    """Copies `out`, a bucket folder or a folder on worker 0, to the local `--results` folder."""
    options = tpu.options
    folder = Path(options.results or f"runs/{tpu.name}").absolute()
    if not options.print_only:
        folder.mkdir(parents=True, exist_ok=True)
    if out.startswith("gs://"):
        cure = f"the results stay in {out}, so try `fetch` again"
        tpu.gcloud.call("storage", "rsync", out, str(folder), "--recursive", cure=cure)
    else:
        workers = Workers(tpu, tpu.require())
        workers.call("pack", out, worker="0")
        with tempfile.TemporaryDirectory() as scratch:
            workers.copy(f"{tpu.name}:dtjax-results.tar", f"{scratch}/results.tar", worker="0")
            if not options.print_only:
                with tarfile.open(f"{scratch}/results.tar") as archive:
                    if not archive.getmembers():
                        say(f"there is nothing in {out} to copy")
                        return
                    archive.extractall(folder, filter="data")
    if not options.print_only:
        say(f"copied {out} to {folder}")
