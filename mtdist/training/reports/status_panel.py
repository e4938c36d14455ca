"""This module renders a run's status as a panel for a terminal of 80 columns or more."""

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mtdist.logs import escape_controls
from mtdist.training.reports.status import METRIC_NAMES, RankTime, Status, format_duration

_BAR_STYLES = {"compute": ("█", "green"), "link": ("▒", "yellow"), "waiting": ("░", "red")}
_BAR_CELLS = 24


def render_panel(status: Status | None) -> RenderableType:
    """Return the panel. `status` is None until the worker has sent its first."""
    if status is None:
        return Panel("starting", title="mtdist", title_align="left", border_style="dim")
    lines = [
        _render_progress(status),
        _render_statistics(status),
        *([_render_latest_scores(status)] if len(status.latest) > 1 else []),
        *map(_render_line, filter(None, (status.device, status.connection))),
    ]
    if len(status.ranks) > 1:
        lines += ["", _render_rank_table(status.ranks)]
    title = Text(f"mtdist: {status.activity}")
    return Panel(Group(*lines), title=title, title_align="left", border_style="dim")


def _render_progress(status: Status) -> RenderableType:
    time_left = (
        f"  {format_duration(status.seconds_left)} left" if status.seconds_left is not None else ""
    )
    row = Table.grid(padding=(0, 2), expand=True)
    for ratio in (None, 1, None):
        row.add_column(ratio=ratio, no_wrap=True)
    row.add_row(
        f"epoch {status.epoch}  update {status.num_updates:,}",
        ProgressBar(total=1, completed=status.share_done),
        f"{status.share_done:.0%}{' of the epoch' * status.is_open_ended}{time_left}",
    )
    return row


def _render_statistics(status: Status) -> RenderableType:
    statistics = [f"best {METRIC_NAMES.get(m, m)} {value:.2f}" for m, value in status.best.items()]
    if status.loss is not None:
        statistics = [
            f"loss {status.loss:.3f}",
            f"{status.tokens_per_second:,.0f} tokens/s",
            *statistics,
        ]
    return _render_line(*statistics, style="bold")


def _render_latest_scores(status: Status) -> RenderableType:
    metric = next(iter(status.best))
    scores = (f"{escape_controls(name)} {value:.2f}" for name, value in status.latest.items())
    return Text(f"latest {METRIC_NAMES.get(metric, metric)}: {',  '.join(scores)}")


def _render_line(*parts: str, style: str = "") -> Text:
    return Text("   ".join(parts), style, no_wrap=True, overflow="ellipsis")


def _render_rank_table(ranks: list[RankTime]) -> RenderableType:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("rank", max_width=17, no_wrap=True)
    table.add_column("", no_wrap=True)
    for name, (mark, colour) in _BAR_STYLES.items():
        table.add_column(Text.assemble((mark, f"not dim {colour}"), f" {name}"), justify="right")
    for times in ranks:
        shares = [getattr(times, name) for name in _BAR_STYLES]
        bar, filled = Text(), 0.0
        for share, (mark, colour) in zip(shares, _BAR_STYLES.values(), strict=True):
            filled += share
            bar.append(mark * (round(filled * _BAR_CELLS) - len(bar)), colour)
        table.add_row(Text(f"{times.rank} {times.host}"), bar, *(f"{s:.0%}" for s in shares))
    return table
