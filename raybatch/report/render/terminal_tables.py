"""The terminal's tables: of the datasets, of the scores side by side, and of the gangs."""

from collections.abc import Iterator, Sequence
from itertools import chain, compress

from rich.text import Text

from raybatch.report.checks.rows import latest_rows
from raybatch.report.render.console import Lines, is_terminal, paragraph, room, table, width
from raybatch.report.schema import Actor, DetectionRow, Report
from raybatch.report.stats import comparison
from raybatch.report.wording import METRICS, percent

MOST_AUROC_LINES = 40  # in a log
FEWEST_SCORES = 3
_OTHER_LINES = 10  # of a screen: the legend, the verdict, the command and the way to the page
_MEANS = len("  1.000  caught")
_WIDE = 100  # columns, from which three datasets fit side by side
_CAUGHT = "caught"


def datasets_table(report: Report, names: Sequence[str]) -> Lines:
    """Of each dataset's new rows, where it has older ones too. Empty columns are left out."""
    header = ["dataset", "rows", "computed", "failed", "flagged", "last run", "expected wrong"]
    lines = []
    for name in names:
        figures, rows = report["datasets"][name], latest_rows(report, name)
        flagged = before = None
        if rows.new and not rows.rows:
            flagged = "no new rows"
        elif rows.flagged is not None and rows.scored:
            among = f" of {rows.scored:,} new" if rows.new else ""
            flagged = f"{rows.flagged:,}{among} ({percent(rows.flagged_share)})"
        for run in [run for run in report["drift"][name]["earlier"] if run["comparable"]][-1:]:
            share = run["new"]["flagged_share"] if rows.new else run["flagged_share"]
            before = None if share is None else percent(share)
        failed = f"{rows.failed:,} {rows.new}".strip() if rows.failed else None
        wrong = percent(rows.expected_wrong["share"]) if rows.expected_wrong else None
        lines.append([name, figures["rows"], figures["computed"], failed, flagged, before, wrong])
    is_used = [any(cell is not None for cell in column) for column in zip(*lines, strict=True)]
    cells = [list(compress(line, is_used)) for line in lines]
    return table(list(compress(header, is_used)), cells, is_ruled=False) if lines else []


def optional_tables(report: Report) -> list[Lines]:
    """Those of a job with domains, references or `resources.verify`, the most telling first."""
    tables = [*_detection(report), *_quality(report), *_gangs(report)]
    return [[*lines, Text()] for lines in tables]


def _detection(report: Report) -> Iterator[Lines]:
    """A terminal gets the best scores, and only their AUROCs if the datasets are many."""
    detection = report["detection"]
    outsides, means = {row["out"] for row in detection}, comparison.mean_aurocs(detection)
    side_by_side = 2 if is_terminal() and width() < _WIDE else 3
    has_repeats = any("repeats" in row for row in detection)
    if is_brief := is_terminal() and len(outsides) > side_by_side and not has_repeats:
        column = max(len("*1.000"), *map(len, outsides)) + 2
        side_by_side = max(2, (width() - max(map(len, means), default=0) - _MEANS) // column)
    grids = list(comparison.grids(detection, side_by_side))
    tables = len(grids) * (1 + has_repeats)
    most = room() - _OTHER_LINES - 3 * tables if is_terminal() else MOST_AUROC_LINES
    most = max(FEWEST_SCORES, most // max(1, tables if is_terminal() else len(grids)))
    shown = comparison.leading(list(means), report["flag"]["score"], most)
    has_means = len(detection) > len(means)
    aurocs, over_seeds = list[Text](), list[Text]()
    for grid in grids:
        header = ["score", *chain(*([name, *[_CAUGHT] * (not is_brief)] for name in grid.outsides))]
        rows = [[s, *chain(*(_auroc(grid, p, is_brief) for p in grid.rows[s]))] for s in shown]
        for score, row in zip(shown, rows, strict=True) if has_means else ():
            row += [f"{means[score]:.3f}", _share(comparison.mean_tpr1(detection, score))]
        best = ", * the best" if len(means) > 1 else ""
        aurocs += [Text(), *paragraph(f"AUROC against {grid.inside} (in-domain){best}", "bold")]
        aurocs += table(header + ["mean", _CAUGHT] * has_means, rows, is_ruled=False)
        if repeats := grid.rows[shown[0]][0].get("repeats"):
            title = f"Mean and deviation over {len(repeats['seeds'])} seeds, against {grid.inside}"
            rows = [[s, *chain(*map(_over_seeds, grid.rows[s]))] for s in shown]
            over_seeds += [Text(), *paragraph(title, "bold"), *table(header, rows, is_ruled=False)]
    legend = paragraph(
        f"An AUROC of 1 tells the rows apart perfectly, and 0.5 is chance. `{_CAUGHT}` is "
        "the share of the out-of-domain rows that are found at 1% false alarms."
    )
    if len(shown) < len(means):
        legend += paragraph(
            f"These are {len(shown)} of {len(means)} scores; the report has them all."
        )
    if aurocs:
        yield aurocs[1:] + legend
    if over_seeds:
        yield over_seeds[1:]
    for (inside, outside), reason in comparison.pairs_without_figures(detection).items():
        yield paragraph(f"No figures for {inside} against {outside}: {reason}.")


def _auroc(grid: comparison.Grid, pair: DetectionRow, is_brief: bool) -> list[str]:
    if pair["auroc"] is None:
        return ["-"] if is_brief else ["-", "-"]
    auroc = f"{'*' * grid.is_best(pair)}{pair['auroc']:.3f}"
    return [auroc] if is_brief else [f"{auroc} ± {pair['auroc_std']:.3f}", _share(pair["tpr1"])]


def _over_seeds(pair: DetectionRow) -> tuple[str, str]:
    repeats = pair["repeats"]
    auroc = "-" if repeats["mean"] is None else f"{repeats['mean']:.3f} ± {repeats['std']:.3f}"
    return auroc, _share(comparison.tpr1_over_seeds(pair))


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.2f}"


def _quality(report: Report) -> Iterator[Lines]:
    rows = []
    for name, quality in report["quality"].items():
        metric, ranked = METRICS[quality["metric"]], comparison.best_at_rejection(quality)
        counts = quality["rows"], quality["without_reference"]
        for score in comparison.leading(ranked, report["flag"]["score"], 2):
            figures = quality["value"], *comparison.milestones(quality, score)
            rows.append([name, score, *counts, *(f"{figure:.1f}" for figure in figures)])
        if not ranked:
            rows.append([name, None, *counts, *[None] * 4])
    if rows:
        title = f"{metric} of the outputs, and with the highest-scoring rows set aside"
        header = ["dataset", "score", "rows", "no reference", "all", "-10%", "-25%", "-50%"]
        yield paragraph(title, "bold") + table(header, rows, text_columns=2)


def _gangs(report: Report) -> Iterator[Lines]:
    if not report["cluster"]["agreement"]:
        return
    rows = (
        [number, member, actor["host"], actor["node"], _device(actor), gang["backend"]]
        for number, gang in enumerate(report["cluster"]["gangs"])
        for actor in gang["actors"]
        for member in actor["members"]
    )
    header = ["gang", "member", "host", "node", "device", "backend"]
    yield table(header, rows, text_columns=6)


def _device(actor: Actor) -> str:
    return f"{actor['device']} (GPU {actor['gpu']})" if actor["gpu"] else actor["device"]
