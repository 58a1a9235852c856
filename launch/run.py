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
    def __init__(self, tpu: Tpu, job: Job) -> None:
        self._tpu, self._job, self._options = tpu, job, tpu.options
        self._started = False

    def execute(self) -> int:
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
        out, in_bucket = self._job.out, (self._job.out or "").startswith("gs://")
        if out and not in_bucket:  # if this fails the TPU stays, for it has the only copy
            results.fetch(self._tpu, out)
        deleted = self._options.keep or self._release()
        if out and in_bucket and status in (0, 3):
            results.fetch(self._tpu, out)
        return status or int(not deleted)

    def _resume_until_done(self, archive: Path) -> int:
        most = self._options.max_resumes
        for resume in range(most + 1):
            if resume:
                # Deleting a TPU shuts its workers down too; that one must not come back.
                with contextlib.suppress(PreemptedError):
                    self._tpu.require()
                say(f"pre-empted; resuming ({resume} of {most})")
            try:
                return self._attempt(archive)
            except PreemptedError:
                self._started = False
        if not self._tpu.created and not self._options.keep:  # else execute() does it
            self._release()
        raise LaunchError(f"pre-empted with --max_resumes {most} used up; the same command resumes")

    def _attempt(self, archive: Path) -> int:
        hosts = self._tpu.acquire().hosts
        try:
            workers = Workers(self._tpu, hosts)
            reports = [workers.report(worker) for worker in range(hosts)]
            running = {report.key for report in reports if report.state == "running"}
            if running - {self._job.key}:
                raise UsageError(f"TPU {self._tpu.name} is running another job; wait, or `stop` it")
            if running:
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
