"""Calls the steps of worker.sh on the TPU's hosts, and copies files to and from them."""

import base64
import dataclasses
import re
import shlex
import uuid
from pathlib import Path

from launch.job import Job
from launch.messages import GcloudError
from launch.tpu import Tpu

_SCRIPT = "dtjax-launch.sh"
_KEEP_ALIVE = "-oServerAliveInterval=30"  # or a connection to a pre-empted host hangs
_SSH_CURE = "check that `gcloud compute tpus tpu-vm ssh` reaches the TPU"


@dataclasses.dataclass(frozen=True)
class Report:
    """What one worker says about its latest job.

    Attributes:
        key: That job's key; empty if the worker has had none.
        state: "running", "lost", or an exit status.
        log: Its log, from the offset that was asked for.
    """

    key: str
    state: str
    log: bytes


class Workers:
    """The `count` hosts of a TPU. Making this copies worker.sh to each."""

    def __init__(self, tpu: Tpu, count: int) -> None:
        self.tpu = tpu
        self.count = count
        self.copy(str(Path(__file__).with_name("worker.sh")), f"{tpu.name}:{_SCRIPT}")

    def install(self, bundle: Path) -> None:
        """Copies the archive `bundle` to every worker, and installs dtjax from it."""
        self.copy(str(bundle), f"{self.tpu.name}:dtjax-launch.tar")
        self.call("install", cure="see the installer's output above", show=True)

    def start(self, job: Job) -> None:
        """Starts `job` on every worker, detached from the connection."""
        attempt = uuid.uuid4().hex[:8]
        if job.arguments[0] == "export" and self.count > 1:  # one host's work
            self.call("start", attempt, job.key, *job.arguments, worker="0")
            self.call("start", attempt, job.key)  # the others record a job with nothing to do
        else:
            self.call("start", attempt, job.key, *job.arguments)

    def report(self, worker: int, offset: int = 0) -> Report:
        """Returns one worker's state, and its log from byte `offset` on."""
        output = self.call("report", str(offset), worker=str(worker))
        if self.tpu.options.print_only:
            return Report("", "0", b"")
        if not (found := re.findall(r"^report:(\w*):(\w+):(\S*):end$", output, re.MULTILINE)):
            raise GcloudError(f"worker {worker} gave no report; {_SSH_CURE}")
        key, state, log = found[-1]
        return Report(key, state, base64.b64decode(log))

    def call(
        self, *step: str, worker: str = "all", cure: str = _SSH_CURE, show: bool = False
    ) -> str:
        """Runs a step of worker.sh over SSH, and returns its output.

        Args:
            *step: The step's name and arguments.
            worker: A worker's number, or "all".
            cure: What to tell the user to do if the step fails.
            show: Pass the output to standard error as it comes, and return none.
        """
        command = shlex.join(["bash", _SCRIPT, *step])
        flags = (f"--worker={worker}", f"--ssh-flag={_KEEP_ALIVE}", f"--command={command}")
        return self.tpu.gcloud.tpus("tpu-vm", "ssh", self.tpu.name, *flags, cure=cure, show=show)

    def copy(self, source: str, target: str, worker: str = "all") -> None:
        """Copies a file with scp. A path on the TPU is written `NAME:PATH`."""
        flags = (f"--worker={worker}", f"--scp-flag={_KEEP_ALIVE}")
        self.tpu.gcloud.tpus("tpu-vm", "scp", source, target, *flags, cure=_SSH_CURE)
