"""Creates, inspects and deletes one TPU, and the queued request of the same name."""

import contextlib
import dataclasses
import json
import shlex
import time
from typing import Any

from launch.gcloud import Gcloud
from launch.messages import GcloudError, LaunchError, PreemptedError, UsageError, say
from launch.options import Options

_RUNTIMES = {
    **dict.fromkeys(("v2", "v3", "v4"), "tpu-ubuntu2204-base"),
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
# A TPU in one of these states never runs again; it can only be deleted.
_PREEMPTED = ("PREEMPTED", "TERMINATED", "SUSPENDING", "SUSPENDED")
# A TPU or a request in one of these becomes ready by itself, or moves on to a state that says why
# not. In any other, such as STOPPED, HIDDEN or FAILED, waiting would never end.
_PENDING = (
    *("STATE_UNSPECIFIED", "CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING"),
    *("STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "UNHIDING", "ENDING"),
)
_BEYOND_REPAIR = "UNKNOWN"  # Google's name for the state after a failed repair
# Marks a TPU made for one job, so that a later `run` that takes over knows to delete it.
_LABEL = "dtjax-launch"


@dataclasses.dataclass(frozen=True)
class Machine:
    """What Google reports about a TPU.

    Attributes:
        state: Such as "READY"; that of its queued request while that is not active.
        accelerator_type: Such as "v5litepod-8".
        queued: Whether it has a queued request.
        spot: Whether it may be pre-empted.
        temporary: Whether it was made for one job, and is deleted after it.
        endpoints: The number of addresses at which gcloud reaches its workers.
        networks: The number of networks that each worker is on.
        reason: Google's words for what is wrong with it, if anything is.
    """

    state: str
    accelerator_type: str
    queued: bool
    spot: bool
    temporary: bool
    endpoints: int = 1
    networks: int = 1
    reason: str = ""

    @property
    def is_lost(self) -> bool:
        """Whether it is to be replaced. A broken TPU of the user's own may still hold files."""
        return self.state in _PREEMPTED or (self.state == _BEYOND_REPAIR and self.temporary)


def _combined_state(node: dict[str, Any], request: dict[str, Any]) -> str:
    """One state from those of a TPU and its queued request, either of which may be absent."""
    status = request.get("state", {})
    request_state: str = status.get("state", "ACTIVE")
    if request_state in _PREEMPTED and status.get("stateInitiator") == "USER":
        return "DELETING"
    if request_state != "ACTIVE":
        return request_state
    node_state: str = node.get("state", "PROVISIONING")
    if request and node_state == "DELETING":  # the request will soon say who did it
        return "ENDING"
    return node_state


class Tpu:
    """The TPU that `--name` and `--zone` identify, whether or not it exists.

    Attributes:
        options: The launcher's flags.
        name: The TPU's name.
        gcloud: Runs commands in its project and zone.
        created: Whether this process has asked Google to create it.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.name = options.name
        self.gcloud = Gcloud(options)
        self.created = False
        self._temporary = not options.keep

    def look(self) -> Machine | None:
        """Returns the state of the TPU, or None if neither it nor a request for it exists."""
        node = self._find("tpu-vm")
        request = self._find("queued-resources") if not node or "queuedResource" in node else {}
        options = self.options
        if options.print_only:
            return Machine(
                "READY", options.accelerator_type, options.queued, options.spot, temporary=True
            )
        if not node and not request:
            return None
        state = _combined_state(node, request)
        node = node or request["tpu"]["nodeSpec"][0]["node"]
        failure = request.get("state", {}).get("failedData", {}).get("error", {})
        reason = failure.get("message") or node.get("healthDescription", "")
        scheduling = node.get("schedulingConfig", {})
        return Machine(
            state,
            node.get("acceleratorType", ""),
            queued=bool(request),
            spot="spot" in request or any(map(scheduling.get, ("spot", "preemptible"))),
            temporary=_LABEL in node.get("labels", {}),
            endpoints=len(node.get("networkEndpoints", ())),
            networks=len(node.get("networkConfigs", ())) or 1,
            reason=" ".join(reason.split()),
        )

    def _find(self, group: str) -> dict[str, Any]:
        # Unlike `describe`, `list` tells an absent TPU from a failed call without parsing errors.
        cure = "check --zone, --project and `gcloud auth list`"
        listed = json.loads(self.gcloud.tpus(group, "list", "--format=json", cure=cure) or "[]")
        return next((each for each in listed if each["name"].split("/")[-1] == self.name), {})

    def require(self) -> Machine:
        """Returns the state of the TPU, if it is ready or may become so.

        Raises:
            PreemptedError: It was pre-empted.
            LaunchError: It is absent, stopped, hidden, failed or being deleted.
        """
        return self._usable(self.look())

    def _usable(self, machine: Machine | None) -> Machine:
        cure = "start a new one, or check --name"
        if machine is None:
            raise LaunchError(f"TPU {self.name} is not in {self.options.zone}; {cure}")
        if machine.is_lost:
            raise PreemptedError(f"TPU {self.name} was pre-empted; the same `run` resumes")
        if machine.state not in ("READY", *_PENDING):
            reason = f" ({machine.reason})" if machine.reason else ""
            raise LaunchError(f"TPU {self.name} is {machine.state}{reason}; {cure}")
        return machine

    def acquire(self) -> Machine:
        """Reuses, replaces or creates the TPU, and waits until it is ready."""
        machine = None if self.options.print_only else self.look()
        if machine:
            tpu_type = machine.accelerator_type
            # Without --spot, a spot TPU's replacement would cost the full price.
            if tpu_type != self.options.accelerator_type or (
                machine.spot and not self.options.spot
            ):
                described = f"--accelerator_type {tpu_type}" + (" --spot" if machine.spot else "")
                raise UsageError(f"TPU {self.name} differs; give {described}, or another --name")
            self._temporary &= machine.temporary
            if machine.is_lost or machine.state == "FAILED":
                self.delete()
                machine = None
        if machine is None:
            self._create()
        return self._wait_until_ready()

    def _wait_until_ready(self) -> Machine:
        announced_state = None
        while True:
            # One failed call must not cost a place in the queue.
            try:
                machine = self.look()
            except GcloudError:
                self.pause()
                machine = self.look()
            machine = self._usable(machine)
            if machine.state == "READY":
                return machine
            if machine.state != announced_state:
                say(f"TPU {self.name} is {machine.state}")
                announced_state = machine.state
            self.pause()

    def _create(self) -> None:
        options = self.options
        tpu_type = options.accelerator_type
        runtime = options.runtime or _RUNTIMES.get(tpu_type.split("-")[0])
        if not runtime:
            raise UsageError(
                f"no software version is known for {tpu_type}; give --runtime, or if the Cloud TPU"
                " API does not offer that chip, see Compute Engine in docs/scaling.md"
            )
        if options.queued:
            group = "queued-resources"
            flags = [f"--node-id={self.name}", f"--runtime-version={runtime}"]
        else:
            group = "tpu-vm"
            flags = [f"--version={runtime}"]
        if options.spot:
            flags.append("--spot")
        if self._temporary:
            flags.append(f"--labels={_LABEL}=temporary")
        flags += [f"--accelerator-type={tpu_type}", *options.create_flag]
        # Said first, because a launcher that is killed can say nothing afterwards.
        if not options.print_only:
            say(f"creating TPU {self.name}, which bills until deleted: {self._delete_command()}")
        self.created = True
        try:
            self.gcloud.tpus(group, "create", self.name, *flags, cure="check the flags and quota")
        except KeyboardInterrupt:
            say(f"Google may still finish creating TPU {self.name}; check with `delete` later")
            raise

    def delete(self) -> None:
        """Deletes the TPU and its queued request, if they exist."""
        # A request cannot be deleted in these states, but soon leaves them.
        while (machine := self.look()) and machine.state in ("PROVISIONING", "SUSPENDING"):
            say(f"TPU {self.name} is {machine.state}; waiting to delete it")
            self.pause()
        if machine and machine.queued:
            self.gcloud.tpus("queued-resources", "delete", self.name, "--force")
        elif machine:
            self.gcloud.tpus("tpu-vm", "delete", self.name)
        if not self.options.print_only:
            say(f"deleted TPU {self.name}" if machine else f"there is no TPU {self.name} to delete")

    def warn_if_billing(self) -> None:
        """Says how to delete the TPU, unless it is known to be gone."""
        if self.options.print_only:
            return
        fact = "may exist and be billing"
        with contextlib.suppress(LaunchError, KeyboardInterrupt):
            if (machine := self.look()) is None:
                return
            verb = "is" if machine.state == "READY" else "may be"
            fact = f"is {machine.state} and {verb} billing"
        say(f"TPU {self.name} {fact}; delete it with: {self._delete_command()}")

    def pause(self) -> None:
        """Waits for `--poll_seconds`."""
        time.sleep(self.options.poll_seconds)

    def _delete_command(self) -> str:
        flags = [f"--name={self.name}", f"--zone={self.options.zone}"]
        if self.options.project:
            flags.append(f"--project={self.options.project}")
        return f"python -m launch delete {shlex.join(flags)}"
