"""This module formats the results of `mtdist evaluate`, as tables or as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from rich.cells import cell_len, set_cell_size

from mtdist.metrics.evaluation_scores import Evaluation
from mtdist.metrics.significance import MetricScore, SystemScores

_SIGNIFICANCE_LEVEL = 0.05
_FEW_LINES = 30  # resamples of so few lines vary too little, and one line does not vary at all
_HEADER = ["system", "BLEU", "95% CI", "p ", "chrF++", "95% CI", "p ", "WER", "CER"]
_LEGEND = (
    "p: paired bootstrap against a table's first system. "
    f"* marks a significant difference (p < {_SIGNIFICANCE_LEVEL})."
)


def format_json(results: Sequence[Evaluation]) -> str:
    return json.dumps({"test_sets": [asdict(result) for result in results]}, indent=2)


def format_tables(results: Sequence[Evaluation]) -> str:
    """Return a table for each test set, and one for its unseen lines if training saw others."""
    blocks = ["\n".join(_format_result(result)) for result in results]
    if any(len(result.systems) > 1 for result in results):
        blocks.append(_LEGEND)
    return "\n\n".join(blocks)


def _format_result(result: Evaluation) -> Iterator[str]:
    title = f"{_quote(result.test_file)} {result.source_lang}-{result.target_lang}"
    counts = [f"{result.lines:,} lines"]
    if result.skipped_rows:
        counts.append(f"{result.skipped_rows:,} more left out for a missing side")
    if (seen := result.seen_lines) is not None:
        counts.append(f"{seen:,} ({seen / result.lines:.0%}) with a source in the training text")
    yield f"{title}: {', '.join(counts)}"
    yield from _format_table(result.systems, result.lines)
    if seen and result.unseen:
        yield f"{title}: the {result.lines - seen:,} unseen lines"
        yield from _format_table(result.unseen, result.lines - seen)
    tables = [table[0] for table in (result.systems, result.unseen) if table]
    yield from dict.fromkeys(f"BLEU    {first.bleu.signature}" for first in tables)
    yield from dict.fromkeys(f"chrF++  {first.chrf.signature}" for first in tables)


def _format_table(systems: Sequence[SystemScores], lines: int) -> Iterator[str]:
    rows = [
        [_quote(s.name), *_format_score(s.bleu), *_format_score(s.chrf)]
        + ["" if rate is None else f"{rate:.2f}" for rate in (s.wer, s.cer)]
        for s in systems
    ]
    columns = [column for column in zip(_HEADER, *rows, strict=True) if any(column[1:])]
    widths = [max(map(cell_len, column)) for column in columns]
    for name, *cells in zip(*columns, strict=True):
        padded = [set_cell_size(name, widths[0]), *map(str.rjust, cells, widths[1:])]
        yield f"  {'  '.join(padded)}".rstrip()
    if lines < _FEW_LINES:
        yield f"  With fewer than {_FEW_LINES} lines, trust neither the intervals nor the p-values."


def _format_score(metric: MetricScore) -> list[str]:
    p_value = ""
    if metric.p_value is not None:
        p_value = f"{metric.p_value:.4f}{'*' if metric.p_value < _SIGNIFICANCE_LEVEL else ' '}"
    return [f"{metric.score:.2f}", f"{metric.mean:.1f} ± {metric.ci:.1f}", p_value]


def _quote(name: str) -> str:
    return name if name.isprintable() else repr(name)
