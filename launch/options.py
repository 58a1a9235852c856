"""The launcher's own flags."""

import re
from collections.abc import Sequence
from typing import Any

from absl import flags

from launch.messages import UsageError

Options = flags.FlagValues


def define() -> Options:
    """Returns the launcher's flags, not yet parsed."""
    options = Options()
    text = flags.DEFINE_string
    switch = flags.DEFINE_boolean
    table: tuple[tuple[Any, str, Any, str], ...] = (
        (text, "name", "dtjax", "The TPU's name."),
        (text, "zone", None, "Its zone. Required."),
        (text, "project", None, "Its project. Default: gcloud's."),
        (text, "accelerator_type", None, "Such as v5litepod-8. Required by run and create."),
        (text, "runtime", None, "The TPU's software version. Default: by its type."),
        (switch, "spot", False, "Use cheaper capacity that may be pre-empted."),
        (switch, "queued", False, "Wait in Google's queue for capacity."),
        (flags.DEFINE_multi_string, "create_flag", [], "One more flag for gcloud's create."),
        (
            flags.DEFINE_integer,
            "disk_gib",
            100,
            "The size of a worker's disk, to check the job by.",
        ),
        (switch, "keep", False, "Keep the TPU when the job ends."),
        (flags.DEFINE_integer, "max_resumes", 10, "The most times to resume after pre-emption."),
        (text, "out", None, "For fetch: the job's --out."),
        (text, "results", None, "The local folder for results. Default: runs/NAME."),
        (flags.DEFINE_float, "poll_seconds", 20, "The pause between looks at the TPU."),
        (switch, "print_only", False, "Print the gcloud commands and run none."),
        (switch, "help", False, "Show this text."),
    )
    for definer, name, default, help_text in table:
        definer(name, default, help_text, flag_values=options)
    return options


def parse(arguments: Sequence[str]) -> tuple[str, Options, list[str]]:
    """Returns the launcher's command, its flags, and the dtjax arguments that follow `--`."""
    separator = arguments.index("--") if "--" in arguments else len(arguments)
    options = define()
    try:
        _, *words = options(["launch", *arguments[:separator]])
    except flags.Error as error:
        raise UsageError(f"{error}; dtjax's flags go after --, and --help lists ours") from error
    if options.help or not words:
        return "help", options, []
    if len(words) > 1:
        raise UsageError(f"{words[1]!r} belongs to no flag; put the dtjax command after --")
    if not options.zone:
        raise UsageError("there is no --zone; give the TPU's, such as us-west4-a")
    if not re.fullmatch(r"[a-z][a-z0-9-]*", options.name):
        raise UsageError(f"{options.name!r} cannot name a TPU; use a-z, then a-z, 0-9 or -")
    if min(options.max_resumes, options.poll_seconds) < 0:
        raise UsageError("--max_resumes or --poll_seconds is negative; give 0 or more")
    command = words[0]
    has_tpu_type = re.fullmatch(r"v\w+-\d+", options.accelerator_type or "")
    if command in ("run", "create") and not has_tpu_type:
        raise UsageError(f"{command} needs a TPU type; give one like --accelerator_type v6e-8")
    return command, options, list(arguments[separator + 1 :])
