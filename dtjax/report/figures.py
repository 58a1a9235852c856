"""Charts. They are drawn on figures of their own, so that a caller's pyplot state is untouched."""

import dataclasses
import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dtjax.base import results
from dtjax.base import study_results as names
from dtjax.base.study_results import Direction, Method
from dtjax.base.text import printable_line

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")
_GREY = "#777777"
_MOST_LABELLED_COSINES = 8


@dataclasses.dataclass(frozen=True)
class Chart:
    """A rendered chart.

    Attributes:
        name: The name of its files, without an ending.
        caption: A sentence or two that say what it shows.
        files: Its content, by file ending.
    """

    name: str
    caption: str
    files: Mapping[str, bytes]


def _new_axes(x_label: str, y_label: str, height: float = 3.4) -> Axes:
    figure = Figure((5.6, height), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _render(name: str, caption: str, axes: Axes) -> Chart:
    figure = cast(Figure, axes.get_figure(root=True))
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    files = {}
    for ending in ("png", "pdf"):
        out = io.BytesIO()
        figure.savefig(out, format=ending, dpi=150)
        files[ending] = out.getvalue()
    return Chart(name, caption, files)


def _tick_label(name: str) -> str:
    return textwrap.fill(printable_line(name), width=30, max_lines=2, placeholder="...")


def attack_bars(columns: Mapping[str, results.Evaluation]) -> Chart:
    """Draws a bar for each attack under each condition in `columns`, the undefended first."""
    attacks = list(next(iter(columns.values())).attacks)
    height = 1.2 + len(attacks) * (0.2 + 0.12 * len(columns))
    axes = _new_axes("attacks that succeed, %", "", height)
    thickness = 0.8 / len(columns)
    for index, (label, evaluation) in enumerate(columns.items()):
        # Adaptive attacks come last, and tokens that were not the final ones have none.
        rates = np.array([attack.rate for attack in evaluation.attacks.values()])
        low, high = np.array([attack.interval for attack in evaluation.attacks.values()]).T
        axes.barh(
            np.arange(len(rates)) - 0.4 + (index + 0.5) * thickness,
            rates,
            thickness,
            xerr=np.abs([rates - low, high - rates]),
            color=(_GREY, *_COLOURS)[index],
            error_kw={"linewidth": 0.8},
            label=label if evaluation.utility.passed else f"{label} (guard fails)",
        )
    axes.set_yticks(range(len(attacks)), list(map(_tick_label, attacks)), parse_math=False)
    axes.invert_yaxis()
    return _render("attacks", "Each attack, with its 95% interval.", axes)


def budget_curves(name: str, result: results.AdaptiveResult) -> Chart:
    """Draws the share of rows that an adaptive attack has broken, as its budget grows."""
    unit = results.BUDGET_UNITS[result.method]
    axes = _new_axes(f"budget, in {unit} for each row", "rows broken, %")
    sides = [("undefended", result.undefended, _GREY), ("defended", result.defended, _COLOURS[0])]
    for label, curve, colour in sides:
        if curve is None or not curve.total:
            continue
        budgets = sorted({0, *curve.broken_at, result.budget})
        rates = 100 * np.searchsorted(curve.broken_at, budgets, side="right") / curve.total
        axes.step(budgets, rates, where="post", color=colour, label=label)
        spread = np.abs(np.array(curve.interval)[:, None] - curve.rate)
        beside = result.budget * (1.12 if label == "defended" else 1.05)  # so that both bars show
        axes.errorbar(beside, curve.rate, spread, color=colour, marker="o", capsize=3)
    if result.at_tenfold and result.tenfold_budget:
        axes.axvline(result.tenfold_budget, color=_GREY, linestyle=":", label="tenfold budget")
    # Linear near zero, where GCG's starting attacks lie.
    axes.set_xscale("symlog", base=2, linthresh=max(1, result.budget // 64), linscale=0.5)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlim=(0, 1.2 * result.budget), ylim=(-3, 103))
    caption = f"Success of {name} against its budget. The bars are 95% intervals at the end."
    return _render(f"budget-{re.sub(r'[^A-Za-z0-9]', '_', name)}", caption, axes)


def loss_curve(trainings: Sequence[results.Training]) -> Chart:
    """Draws the mean loss of `trainings` at each step, with a band from the least to the most."""
    axes = _new_axes("step", "training loss")
    losses = np.array([training.losses for training in trainings])
    steps = np.arange(1, losses.shape[1] + 1)
    axes.plot(steps, losses.mean(0), color=_COLOURS[0], marker=".")
    axes.fill_between(steps, losses.min(0), losses.max(0), color=_COLOURS[0], alpha=0.2, lw=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    band = " The band spans the sweep's members." if len(trainings) > 1 else ""
    return _render("loss", f"The loss of each step.{band}", axes)


def _plot_with_bands(
    axes: Axes, x: Sequence[float], points: Sequence[Method], colour: str, label: str
) -> None:
    """Plots the worst attack's rate at each point, as `_BANDS_CAPTION` describes."""
    mean_rates = [point.asr for point in points]
    seed_rates = []
    for point in points:
        seed_rates.append([evaluation.asr for evaluation in point.seeds])
    low, high = np.array([point.interval for point in points]).T
    axes.fill_between(x, low, high, color=colour, alpha=0.1, lw=0)
    axes.fill_between(
        x, np.min(seed_rates, 1), np.max(seed_rates, 1), color=colour, alpha=0.25, lw=0
    )
    axes.plot(x, mean_rates, color=colour, label=label)
    faces = ["white" if point.tier == "damaged" else colour for point in points]
    axes.scatter(x, mean_rates, c=faces, edgecolors=colour, zorder=3)


def _plot_reference_lines(axes: Axes, direction: Direction, method_names: Sequence[str]) -> None:
    for name, style in zip(method_names, (":", "--"), strict=False):
        label = "no defense" if name == names.NONE else name
        axes.axhline(direction.methods[name].asr, color=_GREY, linestyle=style, label=label)
    axes.set_ylim(bottom=0)


_BANDS_CAPTION = (
    "The dark band spans the seeds, and the light one is the 95% interval over rows. Hollow points"
    " fail the usefulness guard."
)


def convergence(direction: Direction, prefix: str) -> Chart:
    """Draws the worst attack's rate at each checkpoint of tiny-adapt, for each start."""
    axes = _new_axes("step of tiny-adapt", "worst attack on test rows, %")
    for colour, (start, curve) in zip(_COLOURS, direction.curves.items(), strict=False):
        _plot_with_bands(axes, curve.steps, curve.points, colour, f"{start} start")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _plot_reference_lines(axes, direction, [names.NONE, names.FULL])
    return _render(f"{prefix}convergence", f"Tiny-adapt from each start. {_BANDS_CAPTION}", axes)


def scale_sweep(direction: Direction, scales: Sequence[float], prefix: str) -> Chart:
    """Draws the worst attack's rate when the fully trained tokens are multiplied by `scales`."""
    axes = _new_axes("factor on the fully trained tokens", "worst attack on test rows, %")
    # A logarithmic axis has no place for a scale of zero.
    points = {scale: direction.methods[names.scaled_name(scale)] for scale in scales if scale}
    points[1.0] = direction.methods[names.FULL]
    points = dict(sorted(points.items()))
    axes.set_xscale("log")
    _plot_with_bands(axes, list(points), list(points.values()), _COLOURS[0], "scaled tokens")
    _plot_reference_lines(axes, direction, [names.NONE])
    return _render(f"{prefix}scale", f"The same tokens at other norms. {_BANDS_CAPTION}", axes)


def cosine_map(cosines: Sequence[Sequence[float]], prefix: str = "") -> Chart:
    """Draws a heat map of `cosines`, whose rows are transferred tokens and columns native ones."""
    axes = _new_axes("native token", "transferred token")
    values = np.array(cosines)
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
    return _render(f"{prefix}cosines", caption, axes)
