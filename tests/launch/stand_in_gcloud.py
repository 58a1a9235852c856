"""A gcloud whose cloud is the folder $CLOUD. A worker is a home folder, and ssh is bash.

It knows only the flags that the real one documents. Files in $CLOUD inject faults.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

REQUIRED_AND_OPTIONAL = {
    "tpu-vm create": ({"version", "accelerator-type"}, {"spot", "labels", "network"}),
    "queued-resources create": (
        {"runtime-version", "accelerator-type", "node-id"},
        {"spot", "labels", "network"},
    ),
    "tpu-vm list": ({"format"}, set()),
    "queued-resources list": ({"format"}, set()),
    "tpu-vm delete": (set(), set()),
    "queued-resources delete": ({"force"}, set()),
    "tpu-vm ssh": ({"worker", "command"}, {"ssh-flag"}),
    "tpu-vm scp": ({"worker"}, {"scp-flag"}),
    "storage rsync": ({"recursive"}, set()),
}
NO_CAPACITY = '{\n  "code": 8,\n  "message": "There is no more capacity in the zone \\"z\\""\n}'


def fail(text):
    sys.exit(f"ERROR: (gcloud) {text}")


def load(name):
    return json.loads(Path(name).read_text()) if Path(name).exists() else None


def save(name, value):
    Path(f"{name}.new").write_text(json.dumps(value))
    os.replace(f"{name}.new", name)


def take(fault):
    """Whether a fault that happens once is due."""
    due = Path(fault).exists()
    Path(fault).unlink(missing_ok=True)
    return due


def end_jobs(workers):
    for pid in workers.glob("*/alive"):
        with contextlib.suppress(ProcessLookupError, FileNotFoundError, ValueError):
            os.kill(int(pid.read_text()), signal.SIGKILL)


def wipe_workers():
    end_jobs(Path("workers"))
    if Path("workers").exists():
        os.rename("workers", f"wiped-{os.getpid()}")


def preempt():
    wipe_workers()
    if request := load("queued-resources"):
        Path("tpu-vm").unlink()
        suspended = {"state": "SUSPENDED", "stateInitiator": "SERVICE"}
        save("queued-resources", request | {"state": suspended})
    else:
        save("tpu-vm", load("tpu-vm") | {"state": load("lost_as") or "PREEMPTED"})


def create(group, name, flags):
    if load(group):
        fail("ALREADY_EXISTS")
    hosts = 2 if int(flags["accelerator-type"].split("-")[1]) > 8 else 1
    node = {
        "name": f"projects/p/locations/z/nodes/{name}",
        "state": "READY",
        "acceleratorType": flags["accelerator-type"],
        "schedulingConfig": {"spot": "spot" in flags},
        "labels": dict([flags["labels"].split("=")] if "labels" in flags else []),
        "networkEndpoints": load("endpoints") or [{"host": host} for host in range(hosts)],
    } | (load("node") or {})
    if group == "queued-resources":
        waiting = {"state": "WAITING_FOR_RESOURCES"}
        save(group, {"name": name, "state": waiting, "tpu": {"nodeSpec": [{"node": node}]}})
    elif Path("no_capacity").exists():
        fail(NO_CAPACITY)
    else:
        save(group, node)
    if Path("hang_in_create").exists():
        Path("hanging").touch()
        signal.pause()


def list_(group):
    if Path("offline").exists():
        fail("There was a problem refreshing your current auth tokens")
    found = load(group)
    print(json.dumps([{"name": "projects/p/locations/z/nodes/other"}, *filter(None, [found])]))
    if group == "queued-resources" and found and found["state"]["state"].startswith("WAITING"):
        state = "FAILED" if Path("no_capacity").exists() else "ACTIVE"
        details = {"failedData": {"error": {"code": 8, "message": "Quota is\nexhausted"}}}
        save(group, found | {"state": {"state": state} | (details if state == "FAILED" else {})})
        if state == "ACTIVE":
            save("tpu-vm", found["tpu"]["nodeSpec"][0]["node"] | {"queuedResource": "q"})


def delete(group):
    if Path("undeletable").exists() or (group == "tpu-vm" and load("queued-resources")):
        fail("PERMISSION_DENIED")
    wipe_workers()
    Path("tpu-vm").unlink(missing_ok=True)
    Path("queued-resources").unlink(missing_ok=True)


def login(command, folder, env):
    """Runs a command in a session of its own. Importing subprocess would slow every call."""
    if not (pid := os.fork()):
        os.setsid()
        os.chdir(folder)
        os.execvpe("bash", ["bash", "-c", command], env)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGHUP)  # whatever did not detach ends with the login
    return status


def copy(*arguments):
    if os.spawnlp(os.P_WAIT, "cp", "cp", *arguments):
        fail("No such file or directory")


def homes(worker):
    node = load("tpu-vm")
    if not node or node["state"] != "READY" or Path("offline").exists():
        fail("This TPU cannot be reached")
    endpoints = node["networkEndpoints"]
    for index in range(len(endpoints)) if worker == "all" else map(int, worker.split(",")):
        if "host" not in endpoints[index]:
            fail("Connection timed out")
        home = Path("workers", str(endpoints[index]["host"])).absolute()
        home.mkdir(parents=True, exist_ok=True)
        yield home


def ssh(flags):
    status = 0
    for home in list(homes(flags["worker"])):
        for _ in range(2 if Path("repeat").exists() else 1):
            # Like a real worker, it has none of the caller's environment.
            env = {"HOME": str(home), "PATH": os.environ["PATH"], "CLOUD": os.getcwd()}
            status = login(flags["command"], home, env) or status
    sys.exit(status)


def scp(source, target, flags):
    for home in homes(flags["worker"]):
        copy(*(home / p.partition(":")[2] if ":" in p else p for p in (source, target)))


def main(arguments):
    os.chdir(os.environ["CLOUD"])
    with open("calls", "a") as calls:
        print(json.dumps(arguments), file=calls)
    flags = dict(a[2:].partition("=")[::2] for a in arguments if a.startswith("--"))
    words = [a for a in arguments if not a.startswith("--")]
    group, verb, *names = words[2:] if words[:2] == ["compute", "tpus"] else words
    required, optional = REQUIRED_AND_OPTIONAL[f"{group} {verb}"]
    required = required | {"quiet"} | (set() if group == "storage" else {"zone"})
    if not required <= flags.keys() <= required | optional | {"project"}:
        fail(f"wrong flags {sorted(flags)}")
    if take("preempt"):
        preempt()
    {
        "create": lambda: create(group, *names, flags),
        "list": lambda: list_(group),
        "delete": lambda: delete(group),
        "ssh": lambda: ssh(flags),
        "scp": lambda: scp(*names, flags),
        "rsync": lambda: copy("-rT", names[0].removeprefix("gs://"), names[1]),
    }[verb]()


if __name__ == "__main__":
    main(sys.argv[1:])
