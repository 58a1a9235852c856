"""The archive that every worker gets: the source, the job's local inputs, and the Hub token."""

import io
import tarfile
from pathlib import Path

from launch import hub
from launch.job import Job

_CHECKOUT = Path(__file__).resolve().parent.parent
_SOURCE = ("pyproject.toml", "README.md", "LICENSE", "dtjax")


def write(job: Job, path: Path) -> None:
    """Writes the archive for `job` to `path`, readable by its owner alone."""
    path.touch(mode=0o600)  # scp gives the copy the same mode
    with tarfile.open(path, "w", dereference=True) as archive:
        for name in _SOURCE:
            archive.add(_CHECKOUT / name, f"source/{name}", filter=_without_bytecode)
        for remote, local in job.inputs.items():
            archive.add(local, f"work/{remote}")
        if token := hub.token():
            entry = tarfile.TarInfo("token")
            entry.size = len(token)
            entry.mode = 0o600
            archive.addfile(entry, io.BytesIO(token))


def _without_bytecode(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if entry.name.endswith("__pycache__") else entry
