"""The arguments of a command, as one value."""

import dataclasses
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optax

from dtjax.align.maps import AlignFn
from dtjax.attacks.files import Attacks
from dtjax.base import settings
from dtjax.base.storage import Path
from dtjax.data.splits import Tasks
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.metrics import Metric
from dtjax.train.step import Loss

_FILES = ("tasks", "attacks", "train_attacks", "warm_start", "baseline")
_FUNCTIONS = ("align", "loss", "optimizer")  # which results record under other names


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """What any `run_` function with a test or a training takes; see their docstrings.

    Attributes:
        command: The command's name.
        names: Those of the other fields that the command has.
    """

    command: str
    names: tuple[str, ...]
    model: Path | None = None
    tokens: Tokens | Path | None = None
    source: Path | None = None
    native_tokens: Tokens | Path | None = None
    teacher: Path | None = None
    endpoint: str | None = None
    undefended_endpoint: str | None = None
    tasks: Tasks | None = None
    attacks: Attacks | None = None
    train_attacks: Path | None = None
    warm_start: Path | None = None
    metrics: Sequence[Metric] = ()
    baseline: Path | None = None
    out: Path | None = None
    align: AlignFn | None = None
    loss: Loss | None = None
    optimizer: optax.GradientTransformation | None = None
    attack: settings.AttackSettings = settings.AttackSettings()
    running: settings.ModelSettings = settings.ModelSettings()
    prompting: settings.PromptSettings = settings.PromptSettings()
    transfer: settings.TransferSettings = settings.TransferSettings()
    training: settings.AdaptSettings = settings.AdaptSettings()
    sweep: settings.SweepSettings = settings.SweepSettings()
    evaluation: settings.EvaluateSettings = settings.EvaluateSettings()
    sampling: settings.SamplingSettings = settings.SamplingSettings()
    adaptive: settings.AdaptiveSettings = settings.AdaptiveSettings()
    serving: settings.EndpointSettings = settings.EndpointSettings()
    columns: settings.ColumnSettings = settings.ColumnSettings()
    devices: settings.DeviceSettings = settings.DeviceSettings()

    @classmethod
    def of(cls, command: str, given: Mapping[str, Any]) -> "Arguments":
        """Returns the arguments of `command`, from the `locals()` that its function starts with."""
        return cls(command=command, names=tuple(given), **given)

    @classmethod
    def of_known(cls, command: str, given: Mapping[str, Any]) -> "Arguments":
        """Does the same, but leaves out what only other commands take, such as `instruction`."""
        known = {field.name for field in dataclasses.fields(cls)}
        return cls.of(command, {name: given[name] for name in given if name in known})

    @property
    def inputs(self) -> list[object]:
        """The files and folders that the command reads, and must not replace."""
        named = [self.running.prompt_template, self.columns.tools, self.columns.system]
        return [*(getattr(self, name) for name in _FILES), *named]

    def recorded(self, **resolved: Any) -> dict[str, Any]:
        """Returns what a result records of them, with the `resolved` values in place of theirs."""
        left_out = {"model", "out", *_FUNCTIONS}
        if self.command != "attack" and self.evaluation.suite != "adaptive":
            left_out.add("adaptive")
        left_out |= {"devices"} if self.endpoint else {"endpoint", "undefended_endpoint", "serving"}
        return {name: getattr(self, name) for name in self.names if name not in left_out} | resolved

    def flags(self) -> dict[str, Any] | None:
        """Returns the value of each flag that is not at its default; None if one has no flag."""
        flags: dict[str, Any] = {}
        for name in self.names:
            value = getattr(self, name)
            if isinstance(value, settings.Settings):
                flags |= value.changed()
            elif isinstance(value, str | os.PathLike):
                flags[name] = os.fspath(value)
            elif value is not None and value != ():
                return None
        return flags


def command_line(command: str, flags: Mapping[str, Any]) -> str:
    """Returns a line for a shell. A flag whose value is None is left out."""
    return shlex.join(["dtjax", command, *_words(flags)])


def _words(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        if value is True:
            yield f"--{name}"
        elif isinstance(value, tuple):
            yield from (f"--{name}", ",".join(map(str, value)))
        elif isinstance(value, float):
            yield from (f"--{name}", f"{value:.12g}")
        elif value is not None:
            yield from (f"--{name}", str(value))
