"""The launcher, run as a user runs it, against stand-ins for gcloud, the installer and dtjax."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.launch.stand_in_gcloud import end_jobs

HERE = Path(__file__).parent
TOOLS = "base64 bash cat cp flock ls mkdir realpath rm setsid tail tar touch true"
TOKEN = "hf_notARealToken"
SLICE = "--accelerator_type=v5litepod-16"
BUCKET = "--out=gs://bucket/run"
DELETE = "python -m launch delete --name=dtjax --zone=z"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers' script needs Linux")


class Cloud:
    def __init__(self, root):
        self.folder, self.home, tools = root / "cloud", root / "my home", root / "bin"
        for folder in (self.folder, self.home, tools):
            folder.mkdir()
        # The PATH holds nothing else, so that no real gcloud, ssh or pip can be reached.
        for tool in TOOLS.split():
            (tools / tool).symlink_to(shutil.which(tool))
        python = f"#!{sys.executable} -S\n"
        for path, text in {
            tools / "gcloud": python + (HERE / "stand_in_gcloud.py").read_text(),
            tools / "python3": (HERE / "stand_in_installer.sh").read_text(),
            self.folder / "dtjax": python + (HERE / "stand_in_dtjax.py").read_text(),
        }.items():
            path.write_text(text)
            path.chmod(0o755)
        self.env = {
            "PATH": str(tools),
            "HOME": str(self.home),
            "CLOUD": str(self.folder),
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": str(HERE.parent.parent),
        }
        self.result = self.home / "runs/dtjax/result.json"
        self.processes = []

    def start(self, command, *arguments):
        common = ["--zone=z", "--accelerator_type=v6e-8", "--poll_seconds=0.01"]
        process = subprocess.Popen(
            [sys.executable, "-m", "launch", command, *common, *arguments],
            cwd=self.home,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.processes.append(process)
        return process

    def finish(self, process):
        self.out, self.err = process.communicate(timeout=60)
        print(self.out, self.err)  # shown if the test fails
        return process.returncode

    def launch(self, *arguments):
        return self.finish(self.start(*arguments))

    def running(self, *flags):
        """A launcher that is following a job which lasts until "go"."""
        process = self.start("run", *flags, "--", "adapt", "--model=wait")
        assert process.stdout.readline() == "step 1\n"
        return process

    def inject(self, *faults):
        for fault in faults:
            (self.folder / fault).touch()

    def describe(self, name, value):
        (self.folder / name).write_text(json.dumps(value))

    def lines(self, name):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def calls(self, verb):
        return [call for call in self.lines("calls") if verb in call]

    def is_empty(self):
        return not any((self.folder / name).exists() for name in ("tpu-vm", "queued-resources"))


@pytest.fixture
def cloud(tmp_path):
    cloud = Cloud(tmp_path)
    yield cloud
    for process in cloud.processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
    end_jobs(cloud.folder / "workers")


def test_a_slice_runs_on_every_worker_and_keeps_the_token_secret(cloud):
    cloud.env["HF_TOKEN"] = TOKEN
    assert cloud.launch("run", SLICE, "--create_flag=--network=n", "--", "defend", BUCKET) == 0
    for worker in (0, 1):
        (ran,) = cloud.lines(f"ran-{worker}")
        assert ran["arguments"] == ["defend", BUCKET, "--distributed"]
        assert ran["token"] == [TOKEN, 0o600]
        assert cloud.out.count(f"[{worker}] step 1\n") == 1
        assert f"[{worker}] last words\n" in cloud.out
    assert {"--version=v2-alpha-tpuv5-lite", "--network=n"} <= set(*cloud.calls("create"))
    assert TOKEN not in cloud.out + cloud.err + json.dumps(cloud.lines("calls"))
    assert cloud.result.exists()
    assert cloud.is_empty()


def test_quotes_and_spaces_arrive_intact(cloud):
    text = """it's  a "test" $HOME `ls` $(touch hacked); * \\ é\n--second line"""
    arguments = ["generate", "--model=0", "--instruction", text, "--input", "--flagfile=x"]
    assert cloud.launch("run", "--", *arguments) == 0
    (ran,) = cloud.lines("ran-0")
    assert ran["arguments"] == [
        "generate",
        "--model=0",
        f"--instruction={text}",
        "--input=--flagfile=x",
    ]


def test_local_files_reach_the_worker(cloud, tmp_path):
    (cloud.home / "my tasks.csv").write_text("tasks")
    (tmp_path / "all.json").write_text("tokens")
    (cloud.home / "x.flags").write_text("# comment\n--tasks=my tasks.csv\n--out=runs/x\n")
    (cloud.home / ".cache/huggingface").mkdir(parents=True)
    (cloud.home / ".cache/huggingface/token").write_text(TOKEN)
    arguments = ["defend", "--flagfile", "x.flags", "--tokens", f"{tmp_path}/all.json#org/model"]
    assert cloud.launch("run", "--", *arguments) == 0
    (ran,) = cloud.lines("ran-0")
    assert ran["files"] == ["tasks", "tokens"]
    assert ran["arguments"][-1].startswith("--tokens=inputs/")
    assert ran["arguments"][-1].endswith("/all.json#org/model")
    assert ran["token"][0] == TOKEN
    assert cloud.result.exists()


@pytest.mark.slow
@pytest.mark.parametrize("tasks", ["builtin:agent", "pinned:alpaca_data_cleaned.json"])
def test_names_that_dtjax_resolves_are_no_files(cloud, tasks):
    arguments = ["defend", f"--tasks={tasks}", "--tokens=shipped:x", BUCKET]
    assert cloud.launch("run", "--print_only", "--", *arguments) == 0
    commands = [shlex.split(line) for line in cloud.out.splitlines()]
    (start,) = [word for command in commands for word in command if " start " in word]
    assert shlex.split(start)[-4:] == arguments


@pytest.mark.slow
def test_repeated_steps_run_the_job_once(cloud):
    cloud.inject("repeat")
    assert cloud.launch("run", "--", "adapt", "--model=3") == 3
    assert len(cloud.lines("ran-0")) == 1
    assert cloud.out == "step 1\nlast words\n"
    assert cloud.result.exists()


@pytest.mark.slow
def test_the_job_survives_a_login_that_ends_before_it_detaches(cloud):
    setsid, sleep = map(shutil.which, ("setsid", "sleep"))
    slow = Path(cloud.env["PATH"], "setsid")
    slow.unlink()
    slow.write_text(f'#!/usr/bin/env bash\n{{ {sleep} 0.5 && exec {setsid} "$@"; }} &\n')
    slow.chmod(0o755)
    assert cloud.launch("run", "--max_resumes=0", "--", "defend") == 0
    assert len(cloud.lines("ran-0")) == 1


@pytest.mark.slow
def test_export_runs_on_one_worker_of_a_spot_slice_and_starts_again(cloud):
    arguments = ["export", "--model=preempt,0", "--tokens=gs://bucket/run", "--out=defended"]
    assert cloud.launch("run", SLICE, "--spot", "--", *arguments) == 0
    assert [ran["arguments"] for ran in cloud.lines("ran-0")] == [arguments] * 2
    assert not cloud.lines("ran-1")
    assert cloud.result.exists()


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [[0, 0, 1, 1], [0, 1, None, None], [0, 1]])
def test_a_host_on_two_networks_is_one_worker(cloud, hosts):
    cloud.describe("endpoints", [{} if host is None else {"host": host} for host in hosts])
    cloud.describe("node", {"networkConfigs": [{}, {}]})
    assert cloud.launch("run", SLICE, "--", "defend", BUCKET) == 0
    assert [line for line in cloud.out.splitlines() if "step" in line] in (
        ["[0] step 1", "[1] step 1"],
        ["[1] step 1", "[0] step 1"],
    )
    assert [len(cloud.lines(f"ran-{host}")) for host in (0, 1)] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("state", ["HIDDEN", "HIDING", "A_STATE_OF_THE_FUTURE"])
def test_a_tpu_that_will_never_be_ready_is_not_waited_for(cloud, state):
    cloud.describe("node", {"state": state, "healthDescription": "It is away"})
    assert cloud.launch("run", "--", "defend") == 1
    assert f"is {state} (It is away)" in cloud.err
    assert cloud.is_empty()


@pytest.mark.slow
def test_a_failed_repair_replaces_a_tpu_that_was_made_for_the_job(cloud):
    cloud.describe("lost_as", "UNKNOWN")
    assert cloud.launch("run", "--", "adapt", BUCKET, "--model=preempt,0") == 0
    assert len(cloud.calls("create")) == 2
    assert cloud.is_empty()


@pytest.mark.slow
def test_a_failed_repair_leaves_the_users_own_tpu(cloud):
    cloud.describe("node", {"state": "UNKNOWN"})
    assert cloud.launch("create") == 1
    assert cloud.launch("run", "--", "defend") == 1
    assert "is UNKNOWN; start a new one" in cloud.err
    assert not cloud.calls("delete")


@pytest.mark.parametrize(
    ("flags", "cause"), [([], "add --queued"), (["--queued"], "is FAILED (Quota is exhausted)")]
)
def test_no_capacity_leaves_nothing(cloud, flags, cause):
    cloud.inject("no_capacity")
    assert cloud.launch("run", *flags, "--", "defend") == 1
    assert cause in cloud.err.splitlines()[-1]
    assert cloud.is_empty()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--queued"]])
def test_preemption_resumes_on_a_new_tpu(cloud, flags):
    assert cloud.launch("run", "--spot", *flags, "--", "adapt", BUCKET, "--model=preempt,0") == 0
    first, second = cloud.lines("ran-0")
    assert first == second
    assert ["--spot" in call for call in cloud.calls("create")] == [True, True]
    assert cloud.result.exists()
    assert cloud.is_empty()


@pytest.mark.slow
def test_resuming_has_a_limit(cloud):
    assert cloud.launch("run", "--max_resumes=1", "--", "adapt", BUCKET, "--model=143") == 1
    assert len(cloud.lines("ran-0")) == 2
    assert "--max_resumes 1 used up" in cloud.err
    assert cloud.is_empty()


def test_one_failed_worker_ends_the_job(cloud):
    assert cloud.launch("run", SLICE, "--", "adapt", BUCKET, "--model=wait:2") == 2
    assert cloud.is_empty()


def test_a_failed_install_deletes_the_tpu(cloud):
    cloud.inject("broken_install")
    assert cloud.launch("run", "--", "defend") == 1
    assert "No solution found" in cloud.err
    assert cloud.is_empty()


def test_a_failed_delete_is_reported(cloud):
    cloud.inject("undeletable")
    assert cloud.launch("run", "--", "defend") == 1
    assert cloud.err.endswith(f"is billing; delete it with: {DELETE}\n")
    assert cloud.result.exists()


@pytest.mark.slow
def test_lost_contact_is_reported(cloud):
    process = cloud.running()
    cloud.inject("offline")
    assert cloud.finish(process) == 1
    assert cloud.err.endswith(f"may exist and be billing; delete it with: {DELETE}\n")


def test_ctrl_c_while_creating_deletes_the_tpu(cloud):
    cloud.inject("hang_in_create")
    process = cloud.start("run", "--", "defend")
    while not (cloud.folder / "hanging").exists() and process.poll() is None:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGINT)
    assert cloud.finish(process) == 130
    assert cloud.is_empty()


@pytest.mark.slow
def test_the_job_outlives_ctrl_c_and_the_same_command_takes_over(cloud):
    process = cloud.running()
    os.killpg(process.pid, signal.SIGINT)
    assert cloud.finish(process) == 130
    assert cloud.err.endswith(f"is billing; delete it with: {DELETE}\n")
    assert cloud.launch("run", "--", "defend") == 2
    assert "running another job" in cloud.err
    process = cloud.running()
    cloud.inject("go")
    assert cloud.finish(process) == 0
    assert len(cloud.lines("ran-0")) == 1
    assert cloud.result.exists()
    assert cloud.is_empty()


@pytest.mark.slow
def test_a_tpu_that_the_user_deletes_is_not_replaced(cloud):
    process = cloud.running()
    assert cloud.launch("delete") == 0
    assert cloud.finish(process) == 1
    assert len(cloud.calls("create")) == 1


@pytest.mark.slow
def test_step_by_step(cloud):
    assert cloud.launch("create") == 0
    assert cloud.launch("run", SLICE, "--", "defend", BUCKET) == 2
    assert "--accelerator_type v6e-8" in cloud.err
    assert cloud.launch("run", "--", "defend", "--out=mine") == 0
    assert "is billing" in cloud.err
    assert cloud.launch("fetch", "--out=mine", "--results=copy") == 0
    assert (cloud.home / "copy/result.json").exists()
    process = cloud.running()
    process.terminate()
    assert cloud.finish(process) == 130
    assert "is billing" in cloud.err
    assert cloud.launch("stop") == 0
    assert cloud.launch("logs") == 130
    assert cloud.out == "step 1\n"
    assert cloud.launch("delete") == 0
    assert cloud.is_empty()


def test_print_only_runs_nothing(cloud):
    cloud.env["HF_TOKEN"] = TOKEN
    flags = ["--print_only", "--queued", "--spot", "--project=p"]
    assert cloud.launch("run", *flags, "--", "generate", "--model=0", "--input", "it's here") == 0
    commands = [shlex.split(line) for line in cloud.out.splitlines()]
    assert all(command[0] == "gcloud" and "--project=p" in command for command in commands)
    assert commands[0][3:6] == ["queued-resources", "create", "dtjax"]
    assert commands[-1][3:7] == ["queued-resources", "delete", "dtjax", "--force"]
    (start,) = [word for command in commands for word in command if " start " in word]
    assert shlex.split(start)[-1] == "--input=it's here"
    assert TOKEN not in cloud.out + cloud.err
    assert not cloud.lines("calls")
    assert not list(cloud.home.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--spot", "--", "defend"], "gs://"),
        ([SLICE, "--", "defend", "--out=runs/x"], "gs://"),
        (["--", "export", "--model=m", "--tokens=shipped:x", BUCKET], "without gs://"),
        (["--", "defend", "--tasks=absent.csv"], "absent.csv"),
        (["--", "defend", "--attacks=absent.csv"], "absent.csv"),
        (["--", "defend", "--prompt_template=absent.json"], "absent.json"),
        (["--", "defend", "--step=3"], "did you mean --steps"),
        (["--", "adapt"], "needs --model"),
        ([SLICE, "--", "evaluate", "--endpoint=http://127.0.0.1:1/v1", BUCKET], "one host"),
        (["--", "adapt", "--flagfile=absent.flags"], "absent.flags"),
        (["--", "train"], "no dtjax command"),
        (["adapt"], "after --"),
        (["--name=a b", "--", "adapt"], "cannot name"),
    ],
)
def test_mistakes_are_refused_before_anything_bills(cloud, arguments, cause):
    assert cloud.launch("run", *arguments) == 2
    (line,) = cloud.err.splitlines()
    assert cause in line
    assert not cloud.lines("calls")
