"""Prints the workers' logs until their job ends."""

import contextlib

from launch.messages import GcloudError, PreemptedError, say
from launch.workers import Workers

_MOST_FAILED_POLLS = 10


def follow(workers: Workers) -> int:
    """Returns the job's exit status."""
    offsets, failed_polls = [0] * workers.count, 0
    failures: list[str] = []
    while True:
        try:
            states = [_poll(workers, worker, offsets) for worker in range(workers.count)]
            # The first failures are the cause; later ones may be the stop that follows.
            failures = failures or [s for s in states if s not in ("running", "0", "3")]
            if "running" not in states:
                break
            if failures:  # the others could wait for the dead one forever
                workers.call("stop")
            failed_polls = 0
        except GcloudError:
            with contextlib.suppress(GcloudError):
                workers.tpu.require()
            if (failed_polls := failed_polls + 1) == _MOST_FAILED_POLLS:
                raise
            say("a worker does not answer; trying again")
        workers.tpu.pause()
    if "143" in failures or "lost" in failures:
        raise PreemptedError("a worker was shut down; the same `run` resumes")
    return 2 if "2" in failures else max(map(int, failures or states))


def _poll(workers: Workers, worker: int, offsets: list[int]) -> str:
    report = workers.report(worker, offsets[worker])
    log = report.log[: report.log.rfind(b"\n") + 1] if report.state == "running" else report.log
    offsets[worker] += len(log)
    prefix = f"[{worker}] " if len(offsets) > 1 else ""
    for line in log.decode(errors="replace").splitlines():
        print(prefix + line, flush=True)
    return report.state
