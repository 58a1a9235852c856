"""Prints the workers' logs until their job ends."""

import contextlib

from launch.messages import GcloudError, PreemptedError, say
from launch.workers import Workers

_MOST_FAILED_POLLS = 10
# A worker's state is "running", "lost" or its exit status. Status 3 is a verdict, not a crash.
_HEALTHY_STATES = ("running", "0", "3")
_USER_ERROR = "2"
_SIGTERM = "143"


def follow(workers: Workers) -> int:
    """Prints every worker's log until the job ends, and returns the job's exit status.

    Raises:
        PreemptedError: A worker was shut down from outside.
    """
    offsets = [0] * workers.count  # the bytes of each log that are already printed
    failed_polls = 0
    failures: list[str] = []
    while True:
        try:
            states = [_poll(workers, worker, offsets) for worker in range(workers.count)]
            # The first failures are the cause; later ones may be the stop that follows.
            failures = failures or [state for state in states if state not in _HEALTHY_STATES]
            if "running" not in states:
                break
            if failures:  # the others could wait for the dead one forever
                workers.call("stop")
            failed_polls = 0
        except GcloudError:
            with contextlib.suppress(GcloudError):
                workers.tpu.require()
            failed_polls += 1
            if failed_polls == _MOST_FAILED_POLLS:
                raise
            say("a worker does not answer; trying again")
        workers.tpu.pause()
    if _SIGTERM in failures or "lost" in failures:
        raise PreemptedError("a worker was shut down; the same `run` resumes")
    if _USER_ERROR in failures:
        return int(_USER_ERROR)
    return max(map(int, failures or states))


def _poll(workers: Workers, worker: int, offsets: list[int]) -> str:
    """Prints the new lines of one worker's log, advances its offset, and returns its state."""
    report = workers.report(worker, offsets[worker])
    log = report.log
    if report.state == "running":
        log = log[: log.rfind(b"\n") + 1]  # the last line may be half written
    offsets[worker] += len(log)
    prefix = f"[{worker}] " if len(offsets) > 1 else ""
    for line in log.decode(errors="replace").splitlines():
        print(prefix + line, flush=True)
    return report.state
