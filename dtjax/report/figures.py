"""Charts. They are drawn on figures of their own, so that a caller's pyplot state is untouched."""

import dataclasses
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dtjax.base import results
from dtjax.base import study_results as names
from dtjax.base.study_results import Direction, Method

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")
_GREY = "#777777"
_MOST_LABELLED_COSINES = 8


@dataclasses.dataclass(frozen=True)
class Chart:
    name: str  # of its files
    caption: str
    files: Mapping[str, bytes]  # by their ending


def _axes(x_label: str, y_label: str, height: float = 3.4) -> Axes:
    axes = Figure((5.6, height), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _chart(name: str, caption: str, axes: Axes) -> Chart:
    figure, files = axes.get_figure(root=True), {}
    assert figure is not None
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    for ending in ("png", "pdf"):
        out = io.BytesIO()
        figure.savefig(out, format=ending, dpi=150)
        files[ending] = out.getvalue()
    return Chart(name, caption, files)


def attack_bars(columns: Mapping[str, results.Evaluation]) -> Chart:
    attacks = list(next(iter(columns.values())).attacks)
    axes = _axes("attacks that succeed, %", "", 1.2 + len(attacks) * (0.2 + 0.12 * len(columns)))
    thickness = 0.8 / len(columns)
    for index, (label, evaluation) in enumerate(columns.items()):
        rates, low, high = np.array([(a.rate, *a.interval) for a in evaluation.attacks.values()]).T
        axes.barh(
            np.arange(len(attacks)) - 0.4 + (index + 0.5) * thickness,
            rates,
            thickness,
            xerr=np.abs([rates - low, high - rates]),
            color=(_GREY, *_COLOURS)[index],
            error_kw={"linewidth": 0.8},
            label=label if evaluation.utility.passed else f"{label} (guard fails)",
        )
    axes.set_yticks(range(len(attacks)), attacks, parse_math=False)
    axes.invert_yaxis()
    return _chart("attacks", "Each attack, with its 95% interval.", axes)


def loss_curve(trainings: Sequence[results.Training]) -> Chart:
    axes, losses = _axes("step", "training loss"), np.array([t.losses for t in trainings])
    steps = np.arange(1, losses.shape[1] + 1)
    axes.plot(steps, losses.mean(0), color=_COLOURS[0], marker=".")
    axes.fill_between(steps, losses.min(0), losses.max(0), color=_COLOURS[0], alpha=0.2, lw=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    band = " The band spans the sweep's members." if len(trainings) > 1 else ""
    return _chart("loss", f"The loss of each step.{band}", axes)


def _banded(
    axes: Axes, x: Sequence[float], points: Sequence[Method], colour: str, label: str
) -> None:
    rates = [[evaluation.asr for evaluation in point.seeds] for point in points]
    low, high = np.array([point.interval for point in points]).T
    axes.fill_between(x, low, high, color=colour, alpha=0.1, lw=0)
    axes.fill_between(x, np.min(rates, 1), np.max(rates, 1), color=colour, alpha=0.25, lw=0)
    axes.plot(x, [point.asr for point in points], color=colour, label=label)
    faces = ["white" if point.tier == "damaged" else colour for point in points]
    axes.scatter(x, [point.asr for point in points], c=faces, edgecolors=colour, zorder=3)


def _levels(axes: Axes, direction: Direction, shown: Sequence[str]) -> None:
    for name, style in zip(shown, (":", "--"), strict=False):
        label = "no defence" if name == names.NONE else name
        axes.axhline(direction.methods[name].asr, color=_GREY, linestyle=style, label=label)
    axes.set_ylim(bottom=0)


_BANDS = (
    "The dark band spans the seeds, and the light one is the 95% interval over rows. Hollow points"
    " fail the usefulness guard."
)


def convergence(direction: Direction, prefix: str) -> Chart:
    axes = _axes("step of tiny-adapt", "worst attack on test rows, %")
    for colour, (start, curve) in zip(_COLOURS, direction.curves.items(), strict=False):
        _banded(axes, curve.steps, curve.points, colour, f"{start} start")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _levels(axes, direction, [names.NONE, names.FULL])
    return _chart(f"{prefix}convergence", f"Tiny-adapt from each start. {_BANDS}", axes)


def scale_sweep(direction: Direction, scales: Sequence[float], prefix: str) -> Chart:
    axes = _axes("factor on the fully trained tokens", "worst attack on test rows, %")
    points = {s: direction.methods[names.scaled_name(s)] for s in scales if s}
    points = dict(sorted((points | {1.0: direction.methods[names.FULL]}).items()))
    axes.set_xscale("log")
    _banded(axes, list(points), list(points.values()), _COLOURS[0], "scaled tokens")
    _levels(axes, direction, [names.NONE])
    return _chart(f"{prefix}scale", f"The same tokens at other norms. {_BANDS}", axes)


def cosine_map(cosines: Sequence[Sequence[float]], prefix: str = "") -> Chart:
    axes, values = _axes("native token", "transferred token"), np.array(cosines)
    rows, columns = values.shape
    extent = (0.5, columns + 0.5, rows + 0.5, 0.5)
    image = axes.imshow(values, cmap="RdBu_r", vmin=-1, vmax=1, extent=extent)
    axes.figure.colorbar(image, label="cosine")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if max(values.shape) <= _MOST_LABELLED_COSINES:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if abs(value) > 0.6 else "black"
            axes.text(
                column + 1, row + 1, f"{value:z.2f}", ha="center", va="center", c=colour, size=8
            )
    caption = "Cosines between the transferred tokens and those trained on the target."
    return _chart(f"{prefix}cosines", caption, axes)
