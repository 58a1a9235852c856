"""Runs gcloud, or prints what would be run."""

import shlex
import subprocess
import sys

from launch.messages import GcloudError, UsageError
from launch.options import Options


class Gcloud:
    """The gcloud command line, with the launcher's project and zone."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._printed: set[str] = set()

    def tpus(self, *arguments: str, cure: str = "try again", show: bool = False) -> str:
        """Like `call`, for `gcloud compute tpus` in the zone."""
        zone = f"--zone={self._options.zone}"
        return self.call("compute", "tpus", *arguments, zone, cure=cure, show=show)

    def call(self, *arguments: str, cure: str, show: bool = False) -> str:
        """Runs gcloud and returns its output. With `--print_only`, prints the command instead.

        Args:
            *arguments: What follows `gcloud`.
            cure: What to tell the user to do if the call fails.
            show: Pass the output to standard error as it comes, and return none.

        Raises:
            GcloudError: The call failed.
        """
        project = [f"--project={self._options.project}"] if self._options.project else []
        command = ["gcloud", *arguments, *project, "--quiet"]
        if self._options.print_only:
            if (line := shlex.join(command)) not in self._printed:
                self._printed.add(line)
                print(line)
            return ""
        sink = sys.stderr if show else subprocess.PIPE
        try:
            process = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, errors="replace"
            )
        except FileNotFoundError as error:
            raise UsageError("gcloud is not on the PATH; install the Google Cloud CLI") from error
        if process.returncode:
            cause = " ".join((process.stderr or "").rpartition("ERROR: ")[2].split())
            if "no more capacity" in cause:
                cause = f"{self._options.zone} has no capacity for this TPU"
                cure = "add --queued to wait for some, or try another --zone"
            raise GcloudError(
                f"{cause or f'gcloud ended with status {process.returncode}'}; {cure}"
            )
        return process.stdout or ""
