"""A job from start to end: get a TPU, start, follow, resume, fetch and delete."""

import contextlib
import tempfile
from pathlib import Path

from launch import bundle, results
from launch.follow import follow
from launch.job import Job
from launch.messages import GcloudError, LaunchError, PreemptedError, UsageError, say
from launch.tpu import Tpu
from launch.workers import Workers


class Run:
    """The `run` command, for one job on one TPU."""

    def __init__(self, tpu: Tpu, job: Job) -> None:
        self._tpu = tpu
        self._job = job
        self._options = tpu.options
        self._started = False

    def execute(self) -> int:
        """Returns the job's exit status, or 1 if it succeeded but its TPU could not be deleted."""
        try:
            with tempfile.TemporaryDirectory() as scratch:
                archive = Path(scratch, "dtjax-launch.tar")
                if not self._options.print_only:
                    bundle.write(self._job, archive)
                status = self._resume_until_done(archive)
        except BaseException:
            if self._started:
                say("the job may still be running; the same command follows it, `stop` ends it")
            elif self._tpu.created and not self._options.keep:
                self._release()
            raise
        out = self._job.out or ""
        in_bucket = out.startswith("gs://")
        if out and not in_bucket:  # if this fails the TPU stays, for it has the only copy
            results.fetch(self._tpu, out)
        released = self._options.keep or self._release()
        if in_bucket and status in (0, 3):
            results.fetch(self._tpu, out)
        return status or int(not released)

    def _resume_until_done(self, archive: Path) -> int:
        max_resumes = self._options.max_resumes
        for resume in range(max_resumes + 1):
            if resume:
                # Deleting a TPU shuts its workers down too; that one must not come back.
                with contextlib.suppress(PreemptedError):
                    self._tpu.require()
                say(f"pre-empted; resuming ({resume} of {max_resumes})")
            try:
                return self._attempt(archive)
            except PreemptedError:
                self._started = False
        if not self._tpu.created and not self._options.keep:  # else execute() does it
            self._release()
        raise LaunchError(
            f"pre-empted with --max_resumes {max_resumes} used up; the same command resumes"
        )

    def _attempt(self, archive: Path) -> int:
        """Starts the job, unless it is already running, and follows it to its end."""
        machine = self._tpu.acquire()
        try:
            workers = Workers(self._tpu, machine)
            reports = [workers.report(worker) for worker in range(workers.count)]
            running_jobs = {report.key for report in reports if report.state == "running"}
            if running_jobs - {self._job.key}:
                raise UsageError(f"TPU {self._tpu.name} is running another job; wait, or `stop` it")
            if running_jobs:
                say("this command is already running; following it")
            else:
                workers.install(archive)
                workers.start(self._job)
        except GcloudError:
            self._tpu.require()  # pre-emption during set-up is no failure
            raise
        self._started = True
        return follow(workers)

    def _release(self) -> bool:
        """Deletes the TPU if it was made for one job. False if that failed."""
        try:
            if (machine := self._tpu.look()) and machine.temporary:
                self._tpu.delete()
        except LaunchError as error:  # it must not hide the job's own outcome
            say(str(error))
            return False
        return True
