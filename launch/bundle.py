"""The archive that every worker gets: the source, the job's local inputs, and the Hub token."""

import io
import os
import tarfile
from pathlib import Path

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
        if token := _hub_token():
            entry = tarfile.TarInfo("token")
            entry.size = len(token)
            entry.mode = 0o600
            archive.addfile(entry, io.BytesIO(token))


def _without_bytecode(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if entry.name.endswith("__pycache__") else entry


def _hub_token() -> bytes:
    """Looks where huggingface_hub does."""
    if token := os.getenv("HF_TOKEN"):
        return token.encode()
    home = os.getenv("HF_HOME", os.getenv("XDG_CACHE_HOME", "~/.cache") + "/huggingface")
    path = Path(os.getenv("HF_TOKEN_PATH", f"{home}/token")).expanduser()
    return path.read_bytes() if path.is_file() else b""
