"""Compiles programs without running them, to learn how much memory they need."""

import os
from typing import Any, NamedTuple

import jax

from dtjax.base import progress
from dtjax.runtime.device import is_out_of_memory, memory_bytes
from dtjax.runtime.packing import Batch
from dtjax.runtime.sharding import Placement


class Program(NamedTuple):
    """A piece of a command's work: its name, and the functions that it runs one at a time."""

    name: str
    parts: list[jax.stages.Lowered]


def abstract_pack(placement: Placement, stack_size: int | None = None) -> Batch:
    """Returns the shapes of a full pack, or of a stack of `stack_size` packs for training."""
    plan = placement.plan
    num_rows = plan.rows_per_pack * plan.batch_shards
    if stack_size is None:
        array = placement.abstract((num_rows, plan.row_width), "int32", ["batch"])
    else:
        shape = (stack_size, num_rows, plan.training_width)
        if plan.fixed_widths:
            shape = (stack_size, plan.batch_shards, plan.fixed_widths[-1])
        array = placement.abstract(shape, "int32", [None, "batch"])
    return Batch(ids=array, positions=array, segment_ends=array)


def peak_bytes(program: Program) -> int | None:
    """Returns the most memory that a program needs on one device.

    The result is None where the compiler itself gives up for lack of memory.
    """
    progress.note(f"Compiling: {program.name}")
    peaks = []
    for part in program.parts:
        try:
            memory: Any = part.compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if is_out_of_memory(error):
                return None
            raise
        new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peaks.append(int(memory.argument_size_in_bytes + new_outputs + memory.temp_size_in_bytes))
    return max(peaks)


def available_bytes(placement: Placement) -> int:
    """Returns one device's memory. For a CPU that is its share of the host's."""
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return memory_bytes(placement.device) or host_bytes // jax.local_device_count()


def fit_verdict(too_large: list[str], placement: Placement) -> str:
    """Returns the sentence that ends a dry run, given the programs that do not fit."""
    if too_large:
        return (
            f"DOES NOT FIT: {', '.join(too_large)}. Use --remat, a smaller --sweep_chunk, or more"
            " devices on the mesh's tensor or fsdp axis."
        )
    return f"FITS, for prompts of up to {placement.plan.row_width} tokens; longer ones need more."
