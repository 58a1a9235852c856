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
# Marks a TPU made for one job, so that a later `run` that takes over knows to delete it.
_LABEL = "dtjax-launch"


@dataclasses.dataclass(frozen=True)
class Machine:
    state: str
    accelerator_type: str
    queued: bool
    spot: bool
    temporary: bool
    hosts: int = 1


class Tpu:
    def __init__(self, options: Options) -> None:
        self.options, self.name, self.gcloud = options, options.name, Gcloud(options)
        self.created = False
        self._temporary = not options.keep

    def look(self) -> Machine | None:
        node = self._find("tpu-vm")
        request = self._find("queued-resources") if not node or "queuedResource" in node else {}
        if (given := self.options).print_only:
            return Machine("READY", given.accelerator_type, given.queued, given.spot, True)
        if not node and not request:
            return None
        status = request.get("state", {})
        state = status.get("state", "ACTIVE")
        if state == "ACTIVE":
            state = node.get("state", "PROVISIONING")
            if request and state == "DELETING":  # the request will soon say who did it
                state = "UNKNOWN"
        elif state in _PREEMPTED and status.get("stateInitiator") == "USER":
            state = "DELETING"
        node = node or request["tpu"]["nodeSpec"][0]["node"]
        scheduling = node.get("schedulingConfig", {})
        return Machine(
            state,
            node.get("acceleratorType", ""),
            queued=bool(request),
            spot="spot" in request or any(map(scheduling.get, ("spot", "preemptible"))),
            temporary=_LABEL in node.get("labels", {}),
            hosts=len(node.get("networkEndpoints", ())),
        )

    def _find(self, group: str) -> dict[str, Any]:
        # Unlike `describe`, `list` tells an absent TPU from a failed call without parsing errors.
        cure = "check --zone, --project and `gcloud auth list`"
        listed = json.loads(self.gcloud.tpus(group, "list", "--format=json", cure=cure) or "[]")
        return next((each for each in listed if each["name"].split("/")[-1] == self.name), {})

    def require(self) -> Machine:
        """The TPU, if it is ready or may become so."""
        return self._usable(self.look())

    def _usable(self, machine: Machine | None) -> Machine:
        if machine is None or machine.state in ("DELETING", "FAILED", "STOPPING", "STOPPED"):
            state = machine.state if machine else f"not in {self.options.zone}"
            raise LaunchError(f"TPU {self.name} is {state}; start a new one, or check --name")
        if machine.state in _PREEMPTED:
            raise PreemptedError(f"TPU {self.name} was pre-empted; the same `run` resumes")
        return machine

    def acquire(self) -> Machine:
        """Reuses, replaces or creates the TPU, and waits until it is ready."""
        if machine := None if self.options.print_only else self.look():
            kind = machine.accelerator_type
            # Without --spot, a spot TPU's replacement would cost the full price.
            if kind != self.options.accelerator_type or (machine.spot and not self.options.spot):
                described = f"--accelerator_type {kind}" + " --spot" * machine.spot
                raise UsageError(f"TPU {self.name} differs; give {described}, or another --name")
            self._temporary &= machine.temporary
            if machine.state in (*_PREEMPTED, "FAILED"):
                self.delete()
                machine = None
        if machine is None:
            self._create()
        state = "READY"
        while True:
            # One failed call must not cost a place in the queue.
            try:
                machine = self.look()
            except GcloudError:
                self.pause()
                machine = self.look()
            if (machine := self._usable(machine)).state == "READY":
                return machine
            if machine.state != state:
                say(f"TPU {self.name} is {(state := machine.state)}")
            self.pause()

    def _create(self) -> None:
        options, kind = self.options, self.options.accelerator_type
        if not (runtime := options.runtime or _RUNTIMES.get(kind.split("-")[0])):
            raise UsageError(f"no software version is known for {kind}; give --runtime")
        group, flags = "tpu-vm", [f"--version={runtime}"]
        if options.queued:
            group = "queued-resources"
            flags = [f"--node-id={self.name}", f"--runtime-version={runtime}"]
        flags += ["--spot"] * options.spot + [f"--labels={_LABEL}=temporary"] * self._temporary
        flags += [f"--accelerator-type={kind}", *options.create_flag]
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
        # A request cannot be deleted in these states, but soon leaves them.
        while (machine := self.look()) and machine.state in ("PROVISIONING", "SUSPENDING"):
            say(f"TPU {self.name} is {machine.state}; waiting to delete it")
            self.pause()
        if machine:
            group, *force = ("queued-resources", "--force") if machine.queued else ("tpu-vm",)
            self.gcloud.tpus(group, "delete", self.name, *force)
        if not self.options.print_only:
            say(f"deleted TPU {self.name}" if machine else f"there is no TPU {self.name} to delete")

    def warn_if_billing(self) -> None:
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
        time.sleep(self.options.poll_seconds)

    def _delete_command(self) -> str:
        given = [f"--{key}={self.options[key].value}" for key in ("name", "zone", "project")]
        return "python -m launch delete " + shlex.join(given[: 3 if self.options.project else 2])
