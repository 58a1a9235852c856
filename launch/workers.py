"""Calls the steps of worker.sh on the TPU's hosts, and copies files to and from them."""

import base64
import dataclasses
import re
import shlex
import uuid
from pathlib import Path

from launch.job import Job
from launch.messages import GcloudError, say
from launch.tpu import Machine, Tpu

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
    """The hosts of a TPU, numbered from 0. Making this copies worker.sh to each.

    Attributes:
        tpu: Their TPU.
        count: How many there are.
    """

    def __init__(self, tpu: Tpu, machine: Machine) -> None:
        self.tpu = tpu
        self._endpoints = list(range(machine.endpoints))  # gcloud's number for each host
        self._all = "all"
        if machine.networks > 1:
            self._endpoints = self._one_endpoint_for_each_host(machine)
            self._all = ",".join(map(str, self._endpoints))
        self.count = len(self._endpoints)
        self._copy_script("all")

    def _one_endpoint_for_each_host(self, machine: Machine) -> list[int]:
        """Asks who is behind each endpoint.

        gcloud takes every endpoint for a worker. The API does not say whether a host on several
        networks has one or several, or in which order they come.
        """
        endpoint_of: dict[str, int] = {}
        for endpoint in range(machine.endpoints):
            try:
                self._copy_script(str(endpoint))
                output = self.call("identify", worker=str(endpoint))
            except GcloudError:
                say(f"endpoint {endpoint} does not answer; it may be on a private network")
                continue
            for host in re.findall(r"^host:(\S+):end$", output, re.MULTILINE):
                endpoint_of.setdefault(host, endpoint)
        if len(endpoint_of) not in (machine.endpoints, machine.endpoints / machine.networks):
            raise GcloudError(f"only {len(endpoint_of)} of the TPU's hosts answer; {_SSH_CURE}")
        return list(endpoint_of.values())

    def _copy_script(self, worker: str) -> None:
        self.copy(str(Path(__file__).with_name("worker.sh")), f"{self.tpu.name}:{_SCRIPT}", worker)

    def _worker_flag(self, worker: str) -> str:
        return f"--worker={self._all if worker == 'all' else self._endpoints[int(worker)]}"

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
        flags = (self._worker_flag(worker), f"--ssh-flag={_KEEP_ALIVE}", f"--command={command}")
        return self.tpu.gcloud.tpus("tpu-vm", "ssh", self.tpu.name, *flags, cure=cure, show=show)

    def copy(self, source: str, target: str, worker: str = "all") -> None:
        """Copies a file with scp. A path on the TPU is written `NAME:PATH`."""
        flags = (self._worker_flag(worker), f"--scp-flag={_KEEP_ALIVE}")
        self.tpu.gcloud.tpus("tpu-vm", "scp", source, target, *flags, cure=_SSH_CURE)
