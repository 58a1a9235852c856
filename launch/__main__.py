"""usage: python -m launch COMMAND --zone ZONE [flags] [-- DTJAX_COMMAND [dtjax's flags]]

run     Create a TPU if need be, run dtjax on it, resume, fetch the results and delete it.
create  Create a TPU that stays until it is deleted.
logs    Print the workers' logs until the job ends.
stop    Have the job save a checkpoint and end.
fetch   Copy the job's --out to this machine.
delete  Delete the TPU and its queued request.
"""

import signal
import sys
from collections.abc import Sequence

from launch import disk, job, options, results
from launch.follow import follow
from launch.messages import LaunchError, UsageError, say
from launch.run import Run
from launch.tpu import Tpu
from launch.workers import Workers


def main(arguments: Sequence[str]) -> int:
    """Runs one launcher command, and returns its exit status; for `run` and `logs`, the job's."""
    # However it is ended, the launcher must get to say what is still billing.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal_number, signal.default_int_handler)
    tpu = None
    try:
        command, flags, dtjax_arguments = options.parse(arguments)
        if command == "help":
            print(__doc__, flags.get_help(include_special_flags=False), sep="")
            return 0
        if command == "run":
            planned = job.plan(dtjax_arguments, flags)
            disk.check_room(planned, flags.disk_gib)
            tpu = Tpu(flags)
            return Run(tpu, planned).execute()
        if command == "fetch" and not flags.out:
            raise UsageError("fetch needs --out; give the one that the job had")
        if command not in ("create", "logs", "stop", "fetch", "delete"):
            raise UsageError(f"there is no command {command!r}; see --help")
        flags["keep"].value = True  # only `run` makes a TPU for one job
        tpu = Tpu(flags)
        return _single_step(command, tpu)
    except LaunchError as error:
        say(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        say(f"{error}; check the path and the free disk space")
        return 1
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    finally:
        if tpu:
            tpu.warn_if_billing()


def _single_step(command: str, tpu: Tpu) -> int:
    """Runs any command but `run`."""
    if command == "create":
        tpu.acquire()
    elif command == "delete":
        tpu.delete()
    elif command == "fetch":
        results.fetch(tpu, tpu.options.out)
    elif command == "stop":
        Workers(tpu, tpu.require()).call("stop")
    else:
        workers = Workers(tpu, tpu.require())
        if not workers.report(0).key and not tpu.options.print_only:
            raise UsageError(f"TPU {tpu.name} has had no job; start one with `run`")
        return follow(workers)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
