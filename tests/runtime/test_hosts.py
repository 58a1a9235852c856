"""Real processes, in a network namespace that has only loopback."""

import itertools
import json
import pathlib
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import dtjax
from dtjax.cli.main import main
from tests import references
from tests.conftest import quick_compiler

# Brings the interface up with SIOCSIFFLAGS, then keeps the namespace alive.
HOLD = (
    "import fcntl, socket, struct, sys\n"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))\n"
    "print(flush=True); sys.stdin.read()"
)
PORTS = itertools.count(20_000)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts one process of a command for each folder in `places`, each with a cache of its own."""
    started = []

    def processes(arguments, places=(references.ROOT,) * 2):
        port, group = next(PORTS), []
        for index, place in enumerate(places):
            joining = [
                f"--coordinator=127.0.0.1:{port}",
                "--num_processes=2",
                f"--process_id={index}",
            ]
            env = quick_compiler() | {
                "DTJAX_CACHE": str(tmp_path_factory.mktemp("host")),
                "JAX_PLATFORMS": "cpu",
                "PYTHONPATH": str(references.ROOT),
            }
            inside = ["nsenter", f"--target={holder.pid}", "-U", "-n", "--preserve-credentials"]
            command = [*inside, sys.executable, "-m", "dtjax", *arguments, *joining]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            group.append(subprocess.Popen(command, env=env, cwd=place, **pipes))
        started.extend(group)
        return group

    if sys.platform != "linux":
        pytest.skip("network namespaces need Linux")
    isolated = ["unshare", "--map-root-user", "--net", sys.executable, "-c", HOLD]
    with subprocess.Popen(isolated, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not make a network namespace")
        yield processes
        for process in started:
            process.kill()


def ended(group):
    outputs = [process.communicate(timeout=600) for process in group]
    return [process.returncode for process in group], *zip(*outputs, strict=True)


def wait_for_a_new_checkpoint(group, out):
    def steps():
        return {path.name for path in out.glob("checkpoints/*/*") if path.name.isdigit()}

    known = steps()
    while steps() == known:
        assert group[0].poll() is None, group[0].communicate()[1][-3000:]
        time.sleep(0.01)


def test_a_run_survives_a_kill_a_preemption_and_another_mesh(
    start, other_tiny, task_file, tmp_path
):
    training = {
        "steps": 16,
        "validate_every": 16,
        "checkpoint_every": 2,
        "batch_size": 1,
        "validation_rows": 1,
    }
    testing = {"limit": 1, "max_new_tokens": 4, "max_asr": 1, "suite": "question"}
    out = tmp_path / "run"
    flags = {"model": other_tiny, "tasks": task_file, "out": out}
    command = ["defend", *(f"--{k}={v}" for k, v in (flags | training | testing).items())]

    group = start([*command, "--mesh=data=2"])
    wait_for_a_new_checkpoint(group, out)
    group[1].kill()
    assert 0 not in ended(group)[0]

    group = start([*command, "--mesh=tensor=2"])
    wait_for_a_new_checkpoint(group, out)
    group[1].send_signal(signal.SIGTERM)
    statuses, _, errors = ended(group)
    assert statuses == [143, 143]
    assert "Resuming from the checkpoint" in errors[0]
    saved = errors[0].split("saved step ")[1].split(";")[0]

    statuses, printed, errors = ended(start([*command, "--mesh=tensor=2"]))
    has_verdict = [bool(re.search("FAILED|INCONCLUSIVE", text)) for text in printed]
    assert (statuses, has_verdict) == ([3, 3], [True, False])
    assert f"Resuming from the checkpoint of step {saved}\n" in errors[1]

    alone = dtjax.run_defend(
        **flags | {"out": tmp_path / "alone"},
        training=dtjax.AdaptSettings(**training),
        evaluation=dtjax.EvaluateSettings(**testing),
    )
    result = json.loads((out / "result.json").read_text())
    assert len(result["devices"]) == 2
    assert result["training"]["losses"] == pytest.approx(alone.training.losses, rel=1e-3)
    ours, theirs = (dtjax.Tokens.load(folder).values for folder in (out, alone.out))
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)
    assert (out / "answers.jsonl").read_text() == pathlib.Path(
        alone.out, "answers.jsonl"
    ).read_text()


def test_two_hosts_study_what_one_does(start, tiny, other_tiny, tmp_path):
    command = ["study", f"--flagfile={references.ROOT}/configs/smoke.flags"]
    command += [f"--source={tiny}", f"--model={other_tiny}"]
    statuses, _, errors = ended(start([*command, "--mesh=fsdp=2", f"--out={tmp_path}/two"]))
    assert statuses == [0, 0], errors[0][-3000:]
    assert main([*command, f"--out={tmp_path}/one"]) == 0
    for name in ("answers.jsonl", "tables/measurements.csv", "tables/forward-map.csv"):
        one, two = ((tmp_path / run / name).read_text().splitlines()[:-1] for run in ("one", "two"))
        assert one == two


def test_a_folder_that_only_one_host_sees_is_refused(start, tiny, tmp_path_factory):
    places = [tmp_path_factory.mktemp("local") for _ in range(2)]
    statuses, _, errors = ended(start(["evaluate", f"--model={tiny}", "--out=run"], places))
    assert statuses == [2, 2]
    assert all("give --out on a shared file system" in text for text in errors)
