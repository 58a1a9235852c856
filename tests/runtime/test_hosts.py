"""Real processes, in a network namespace that has only loopback."""

import importlib.util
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
HERE = pathlib.Path(__file__).parent
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(scope="module")
def isolated_python():
    """The command that runs Python inside the namespace."""
    if sys.platform != "linux":
        pytest.skip("network namespaces need Linux")
    isolated = ["unshare", "--map-root-user", "--net", sys.executable, "-c", HOLD]
    with subprocess.Popen(isolated, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not make a network namespace")
        inside = ["nsenter", f"--target={holder.pid}", "-U", "-n", "--preserve-credentials"]
        yield [*inside, sys.executable]


def host_environment(cache):
    return quick_compiler() | {
        "DTJAX_CACHE": str(cache),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(references.ROOT),
    }


@pytest.fixture
def start(isolated_python, tmp_path):
    """Starts one process of a command for each folder in `places`, each with a cache of its own."""
    started = []

    def processes(arguments, places=(references.ROOT,) * 2, without=None):
        port, group = next(PORTS), []
        for index, place in enumerate(places):
            joining = [
                f"--coordinator=127.0.0.1:{port}",
                "--num_processes=2",
                f"--process_id={index}",
            ]
            env = host_environment(tmp_path / f"cache-{port}-{index}")
            env.pop(without, None)
            command = [*isolated_python, "-m", "dtjax", *arguments, *joining]
            group.append(subprocess.Popen(command, env=env, cwd=place, **PIPES))
        started.extend(group)
        return group

    yield processes
    for process in started:
        process.kill()


@pytest.fixture
def bucket(isolated_python, tmp_path, monkeypatch):
    """Points child processes at an emulator of gs://bucket, and yields the folder of its files."""
    if not all(map(importlib.util.find_spec, ("gcp_storage_emulator", "gcsfs"))):
        pytest.skip("gs:// needs a storage emulator; install the extra `emulator`")
    port = next(PORTS)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    for name, value in {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",  # gcsfs and google-cloud-storage
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # the emulator has no gRPC
        "GCSFS_NO_TELEMETRY": "true",  # which would ask the metadata server
        "NO_GCE_CHECK": "true",  # as would google-auth
        "CLOUDSDK_CONFIG": str(tmp_path / "no-credentials"),
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{port}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",  # tensorstore then looks for no other
    }.items():
        monkeypatch.setenv(name, value)
    command = [*isolated_python, HERE / "bucket_emulator.py", str(port), tmp_path / "emulator"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as emulator:
        assert emulator.stdout.readline()
        yield tmp_path / "emulator" / ".cloudstorage" / "bucket"


def ended(group):
    outputs = [process.communicate(timeout=600) for process in group]
    return [process.returncode for process in group], *zip(*outputs, strict=True)


def wait_for_a_new_checkpoint(group, out):
    def steps():
        return set(out.glob("checkpoints/*/*/commit_success.txt"))

    known = steps()
    while steps() == known:
        assert group[0].poll() is None, group[0].communicate()[1][-3000:]
        time.sleep(0.01)


@pytest.mark.slow
def test_a_run_in_a_bucket_survives_a_kill_a_preemption_and_another_mesh(
    bucket, start, isolated_python, other_tiny, task_file, tmp_path
):
    training = {
        "steps": 16,
        "validate_every": 16,
        "checkpoint_every": 2,
        "batch_size": 1,
        "validation_rows": 1,
    }
    testing = {"limit": 1, "max_new_tokens": 4, "max_asr": 1, "suite": "question"}
    out = bucket / "run"
    flags = {"model": other_tiny, "tasks": task_file, "out": "gs://bucket/run"}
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

    script = [HERE / "in_a_bucket.py", other_tiny, flags["out"], tmp_path / "export"]
    env = host_environment(tmp_path / "cache")
    afterwards = subprocess.run([*isolated_python, *script], env=env, **PIPES)
    assert afterwards.returncode == 0, afterwards.stderr[-3000:]


@pytest.mark.slow
def test_two_hosts_study_what_one_does(start, tiny, other_tiny, tmp_path):
    command = ["study", f"--flagfile={references.ROOT}/configs/smoke.flags"]
    command += [f"--source={tiny}", f"--model={other_tiny}"]
    statuses, _, errors = ended(start([*command, "--mesh=fsdp=2", f"--out={tmp_path}/two"]))
    assert statuses == [0, 0], errors[0][-3000:]
    assert main([*command, f"--out={tmp_path}/one"]) == 0
    for name in ("answers.jsonl", "tables/measurements.csv", "tables/forward-map.csv"):
        one, two = ((tmp_path / run / name).read_text().splitlines()[:-1] for run in ("one", "two"))
        assert one == two


@pytest.mark.slow
def test_hosts_that_share_no_disk(start, tiny, tmp_path, tmp_path_factory):
    places = [tmp_path_factory.mktemp("local") for _ in range(2)]
    command = ["evaluate", f"--model={tiny}", "--out=run"]
    statuses, _, errors = ended(start(command, places, without="JAX_COMPILATION_CACHE_DIR"))
    assert statuses == [2, 2]
    assert all("give --out on a shared file system" in text for text in errors)
    # They compiled their messages to each other. A second run must not find that on one alone.
    assert len(list(tmp_path.glob("cache-*/digests"))) == 2
    assert not list(tmp_path.glob("cache-*/xla/*-cache"))


@pytest.mark.slow
def test_results_in_a_bucket_are_replaced_as_a_whole(bucket, isolated_python):
    subprocess.run([*isolated_python, HERE.parent / "runs" / "in_a_bucket.py"], check=True)
    assert (bucket / "run" / "result.json").exists()
