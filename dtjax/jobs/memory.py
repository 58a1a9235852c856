"""Compiles a command's largest programs from the config alone, and adds up their memory."""

import dataclasses
import pathlib

import jax

from dtjax.align.programs import alignment_program
from dtjax.base.results import DryRunResult, Plan
from dtjax.base.settings import StudySettings, SweepSettings
from dtjax.base.storage import Path
from dtjax.checkpoint.language_model import config_for_device
from dtjax.checkpoint.target import open_model
from dtjax.engine.programs import sampling_programs
from dtjax.jobs.arguments import Arguments
from dtjax.model.weights import abstract_params
from dtjax.runtime import hosts
from dtjax.runtime.programs import Program, abstract_pack, available_bytes, fit_verdict, peak_bytes
from dtjax.runtime.sharding import place
from dtjax.runtime.topologies import absent_devices
from dtjax.study.design import SEEDS
from dtjax.train.programs import training_program
from dtjax.train.stacking import even_stack_size, max_stack_size

# The commands that do each kind of work.
_ALIGNING = ("defend", "transfer", "study", "geometry")
_TRAINING = ("defend", "adapt", "study")
_DECODING = (*_TRAINING, "evaluate", "attack", "generate")


def no_memory_needed(model: str, plan: Plan) -> DryRunResult:
    """Returns the result of a dry run against a server, which has only a `plan`."""
    return DryRunResult(
        model=model,
        device="the server's",
        mesh={},
        device_bytes=0,
        weight_bytes=0,
        program_bytes={},
        passed=True,
        verdict="A server needs no memory here.",
        plan=plan,
    )


def has_weights(model: Path) -> bool:
    """Returns whether `model` is more than a folder with a config."""
    folder = pathlib.Path(model).expanduser()
    return not folder.is_dir() or any(folder.glob("*.safetensors"))


def check_memory(
    model: Path, arguments: Arguments, study: StudySettings, topology: str | None
) -> DryRunResult:
    """Finds out whether a command fits in memory, without loading any weights.

    Args:
        model: The model's folder or Hub id. Only its config is read.
        arguments: The command's.
        study: The starts that a study trains from.
        topology: A TPU slice to compile for, in place of these devices.
    """
    command, source, teacher = arguments.command, arguments.source, arguments.teacher
    running, training, sweep = arguments.running, arguments.training, arguments.sweep
    training = dataclasses.replace(training, num_tokens=training.fresh_count(running.placement))
    devices = arguments.devices
    hosts.join(devices)
    chips = absent_devices(topology) if topology else jax.devices()
    # A study runs both its models, one at a time, so the larger one decides.
    references = [model, source] if command == "study" and source else [model]
    checkpoint = max(
        map(open_model, references), key=lambda opened: opened.stated_config.weight_bytes
    )
    config = config_for_device(checkpoint.stated_config, running, chips[0])
    placement = place(devices.mesh_sizes, config, chips)
    params = abstract_params(config, placement)

    teacher_params = None
    if teacher:
        teacher_config = config_for_device(open_model(teacher).stated_config, running, chips[0])
        teacher_params = abstract_params(teacher_config, placement)
    teacher_bytes = teacher_params.bytes_per_device if teacher_params else 0

    programs = []
    if command in _ALIGNING:
        programs.append(alignment_program(config.width, placement))
    if command in _TRAINING:
        num_members = _count_members(command, sweep, study)
        pack_tokens = abstract_pack(placement, 1).ids.size
        chunk = sweep.sweep_chunk or max_stack_size(params, pack_tokens, teacher_bytes)
        stack_size = even_stack_size(num_members, chunk)
        programs.append(training_program(params, training, num_members, stack_size))
    if command in _DECODING:
        programs.extend(sampling_programs(params, training.fresh_count(), teacher_bytes))

    needs = {program.name: _bytes_beside(program, teacher_bytes) for program in programs}
    if teacher_params:
        for program in sampling_programs(teacher_params, 0, params.bytes_per_device):
            named = program._replace(name=f"{program.name} (teacher)")
            needs[named.name] = _bytes_beside(named, params.bytes_per_device)
    available = available_bytes(placement)
    too_large = [name for name, need in needs.items() if need is None or need > available]
    return DryRunResult(
        model=checkpoint.name,
        device=chips[0].device_kind,
        mesh=dict(placement.mesh.shape),
        device_bytes=available,
        weight_bytes=params.bytes_per_device + teacher_bytes,
        program_bytes=needs,
        passed=not too_large,
        verdict=fit_verdict(too_large, placement),
    )


def _bytes_beside(program: Program, other_bytes: int) -> int | None:
    """Returns what `peak_bytes` does, plus the weights of a model that the program does not use."""
    peak = peak_bytes(program)
    return None if peak is None else peak + other_bytes


def _count_members(command: str, sweep: SweepSettings, study: StudySettings) -> int:
    """Returns how many runs the command trains together."""
    num_rates = len(sweep.learning_rates) or 1
    if command == "study":
        return len(study.starts) * len(sweep.seeds or SEEDS) * num_rates
    return (len(sweep.seeds) or 1) * num_rates
