"""This module draws one figure, with a panel for each statistic that the inputs contain."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from mtdist.config.commands.plot import Axis, PlotConfig
from mtdist.diagnostics.plots.inputs import (
    METRICS_NAMES,
    Record,
    Run,
    Sweep,
    find_input_file,
    read_input,
)
from mtdist.errors import DataError
from mtdist.files import atomic_file, refuse_to_replace

logger = logging.getLogger(__name__)

_MARK_STYLES: dict[str, Any] = {"restart": ":", "fallback": "-."}
_VALIDATION_STYLE: dict[str, Any] = {"marker": "o", "markersize": 3.5, "linewidth": 1.5}
_COLOURS, _MARKERS = 10, "os^vD"
_MAX_MINUTES = 180
_MBIT_PER_GB = 8000
_STYLE: Any = {
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a path may hold dollar signs
}


def plot(config: PlotConfig) -> None:
    """Read the inputs, and write their figure to `config.output`."""
    paths = list(dict.fromkeys(config.inputs))
    refuse_to_replace(config.output, "--output", map(find_input_file, paths))
    inputs = dict(zip(_name_inputs(paths), map(read_input, paths), strict=True))
    with matplotlib.rc_context(_STYLE), atomic_file(config.output) as partial_file:
        figure = draw(inputs, config.x_axis)
        figure.savefig(partial_file, format=config.output.suffix[1:].lower(), dpi=130)
    logger.info("wrote %s", config.output)


def draw(inputs: dict[str, Run | Sweep], axis: Axis) -> Figure:
    """Return the figure of `inputs`, whose keys are the names in the legend."""
    sweeps = {name: item for name, item in inputs.items() if isinstance(item, Sweep)}
    runs = _Runs({name: item for name, item in inputs.items() if isinstance(item, Run)}, axis)
    panels: list[Callable[[Axes], None]] = [
        partial(runs.draw, title=title, statistic=statistic)
        for statistic, title, needed in (
            ("loss", "Loss (bits a token)", "loss"),
            ("bleu", "Validation BLEU", "bleu"),
            ("chrf", "Validation chrF", "best_chrf"),
            ("wer", "Validation WER", "wer"),
            ("wps", "Target tokens a second", "wps"),
        )
        if runs.has_statistic(needed)
    ]
    if sweeps:
        panels.append(partial(_draw_bandwidth, sweeps=sweeps))
    if not panels:
        raise DataError("There is nothing to draw yet: no run has logged an update.")
    figure = Figure(figsize=(max(7, 4.6 * len(panels)), 4.4), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel(axes)
    if handles := runs.make_legend():
        columns = min(len(handles), 3 * len(panels))
        figure.legend(handles=handles, loc="outside lower center", ncols=columns)
    return figure


@dataclass(frozen=True)
class _Runs:
    """This class draws several runs on the same axes, each in its own colour.

    A run's further validation sets take further colours, and then other markers.
    """

    by_name: dict[str, Run]
    axis: Axis

    def has_statistic(self, statistic: str) -> bool:
        records = (record for run in self.by_name.values() for record in run.records)
        return any(getattr(r, statistic) is not None for r in records if r.event != "test")

    def draw(self, axes: Axes, title: str, statistic: str) -> None:
        (unit, seconds), styles = self._choose_time_unit(), self._choose_split_styles()
        axes.set(title=title, xlabel=unit if self.axis == "time" else "updates")

        def get_x(run: Run, record: Record) -> float:
            return (
                (record.time - run.start_time) / seconds
                if self.axis == "time"
                else record.num_updates
            )

        for number, (name, run) in enumerate(self.by_name.items()):
            training = run.select("train_inner") or run.select("train")
            curves = [(training, dict[str, Any]())]
            curves += [(run.select("valid", split), styles[name, split]) for split in run.splits]
            for records, split_style in curves:
                points = [
                    (get_x(run, r), getattr(r, statistic))
                    for r in records
                    if statistic in r.model_fields_set
                ]
                # A value that was not finite is None, and leaves a gap.
                if points and (records is training or statistic != "wps"):
                    style = split_style or _choose_training_style(len(points))
                    axes.plot(*zip(*points, strict=True), **{"color": f"C{number}", **style})
            for mark in run.marks:
                position, dashes = get_x(run, mark.start), _MARK_STYLES[mark.kind]
                axes.axvline(position, color=f"C{number}", linestyle=dashes, linewidth=1.2)
        axes.yaxis.set_major_formatter("{x:,g}" if statistic != "wps" else "{x:,.0f}")
        axes.set_xlim(left=min(0, axes.get_xlim()[0]))
        if statistic == "wps":
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])

    def make_legend(self) -> list[Line2D]:
        runs = list(self.by_name.values())
        lines = [
            Line2D([], [], color=f"C{n}", lw=5, label=name) for n, name in enumerate(self.by_name)
        ]
        if any(run.splits for run in runs):
            lines.append(Line2D([], [], color="0.3", label="training", **_choose_training_style(2)))
            lines.append(Line2D([], [], color="0.3", label="validation", **_VALIDATION_STYLE))
        for (name, split), style in self._choose_split_styles().items():
            if len(self.by_name[name].splits) > 1:
                label = f"{name}: {split}" if len(runs) > 1 else split
                lines.append(Line2D([], [], label=label, **style))
        for kind, dashes in _MARK_STYLES.items():
            if marks := [mark for run in runs for mark in run.marks if mark.kind == kind]:
                backends = ", ".join(dict.fromkeys(str(mark.start.backend) for mark in marks))
                label = kind if kind == "restart" else f"{kind} to {backends}"
                lines.append(Line2D([], [], color="0.3", linestyle=dashes, label=label))
        return lines

    def _choose_split_styles(self) -> dict[tuple[str, str | None], dict[str, Any]]:
        """Return the style of each validation set, by the names of its run and of the set."""
        further = count(len(self.by_name))
        return {
            (name, split): _choose_validation_style(next(further) if index else number)
            for number, (name, run) in enumerate(self.by_name.items())
            for index, split in enumerate(run.splits)
        }

    def _choose_time_unit(self) -> tuple[str, int]:
        """Return the name of the unit for the time axis, and its length in seconds."""
        spans = (r.time - run.start_time for run in self.by_name.values() for r in run.records)
        return ("minutes", 60) if max(spans) < _MAX_MINUTES * 60 else ("hours", 3600)


def _choose_validation_style(number: int) -> dict[str, Any]:
    marker = _MARKERS[number // _COLOURS % len(_MARKERS)]
    return _VALIDATION_STYLE | {"color": f"C{number}", "marker": marker}


def _choose_training_style(points: int) -> dict[str, Any]:
    return {"linewidth": 1, "alpha": 0.65, "marker": "." if points == 1 else None}


def _draw_bandwidth(axes: Axes, sweeps: dict[str, Sweep]) -> None:
    for name, sweep in sweeps.items():
        for case, points in sweep.curves.items():
            sizes, rates = zip(*points, strict=True)
            label = f"{name}: {case}" if len(sweep.curves) > 1 else name
            axes.plot(
                sizes,
                [rate * _MBIT_PER_GB for rate in rates],
                marker="o",
                markersize=3,
                label=label,
            )
    axes.set(title="Bus bandwidth (Mbit/s)", xlabel="size", ylim=(0, None))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: _format_bytes(size)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.legend(handles=axes.lines, labels=[str(line.get_label()) for line in axes.lines])


def _format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:g} {unit}"
        size /= 1024
    return f"{size:g} GiB"


def _name_inputs(paths: Sequence[Path]) -> list[str]:
    """Return a name for each path, with enough of the path to tell it from the others."""
    absolute = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    absolute = [path.parent if path.name in METRICS_NAMES else path for path in absolute]
    if len({path.name for path in absolute}) == len(paths):
        return [path.name for path in absolute]
    if len(set(absolute)) < len(paths):
        return [*map(str, paths)]
    return [str(path.relative_to(os.path.commonpath(absolute))) for path in absolute]
