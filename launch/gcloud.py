"""Runs gcloud, or prints what would be run."""

import shlex
import subprocess
import sys

from launch.messages import GcloudError, UsageError
from launch.options import Options


class Gcloud:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._printed: set[str] = set()

    def tpus(self, *arguments: str, cure: str = "try again", show: bool = False) -> str:
        zone = f"--zone={self._options.zone}"
        return self.call("compute", "tpus", *arguments, zone, cure=cure, show=show)

    def call(self, *arguments: str, cure: str, show: bool = False) -> str:
        """Returns the command's output, unless `show` passes it on as it comes."""
        project = [f"--project={self._options.project}"] if self._options.project else []
        command = ["gcloud", *arguments, *project, "--quiet"]
        if self._options.print_only:
            if (line := shlex.join(command)) not in self._printed:
                self._printed.add(line)
                print(line)
            return ""
        sink = sys.stderr if show else subprocess.PIPE
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, errors="replace"
            )
        except FileNotFoundError as error:
            raise UsageError("gcloud is not on the PATH; install the Google Cloud CLI") from error
        if done.returncode:
            cause = " ".join((done.stderr or "").rpartition("ERROR: ")[2].split())
            if "no more capacity" in cause:
                cause = f"{self._options.zone} has no capacity for this TPU"
                cure = "add --queued to wait for some, or try another --zone"
            raise GcloudError(f"{cause or f'gcloud ended with status {done.returncode}'}; {cure}")
        return done.stdout or ""
