"""One view of the statistics for all of a dataset's rows and for its new rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from raybatch.report.checks.finding import Finding, command
from raybatch.report.schema import (
    ClassMix,
    DatasetFigures,
    Distinct,
    ExpectedWrong,
    Flag,
    Measurements,
    Onset,
    Severity,
    Shift,
    Slice,
)
from raybatch.report.wording import counted, interval, percent, rate

# That one kind of test fires on an ordinary night, over all of a run's datasets and scores. The
# standard checks take three times this together, and so stay within 2%.
CHANCE = 0.005
LEAST_SHIFT = 0.1  # as a distance between distributions: with enough rows, a trifle is significant
EXCESS, EXCESS_POINTS = 3, 0.05  # a flagged share matters from so many times the rate, or above it


@dataclass(frozen=True)
class Rows:
    """The statistics of a dataset's rows, or of its new ones."""

    dataset: str
    domain: str | None
    new: str  # "new " or nothing, to go before a noun
    rows: int
    failed: int
    truncated: int
    flagged: int | None
    p_value: float | None  # of so many flags
    distinct: Distinct
    shifts: Mapping[str, Shift]  # by score
    compared_rows: int  # in the shift of the flag's score
    groups: Mapping[int, int]  # rows, by id
    expected_wrong: ExpectedWrong | None
    slices: Sequence[Slice]
    classes: ClassMix | None

    @property
    def scored(self) -> int:
        return self.rows - self.failed

    @property
    def flagged_share(self) -> float:
        return self.flagged / self.scored if self.flagged else 0

    def share_clause(self, count: int, whole: int) -> str:
        return f"{count:,} of {whole:,} {self.new}rows of {self.dataset} ({percent(count / whole)})"

    def flagged_clause(self) -> str:
        verb = "is" if self.flagged == 1 else "are"
        return f"{self.share_clause(self.flagged or 0, self.scored)} {verb} flagged"

    def wrong_clause(self) -> str:
        assert self.expected_wrong
        share, rows = self.expected_wrong["share"], self.expected_wrong.get("rows", self.scored)
        answers = counted(rows, f"{self.new}answer")
        return (
            f"About {round(share * rows):,} of {answers} in {self.dataset} are "
            f"probably wrong: {percent(share)} ({interval(self.expected_wrong)})"
        )

    def export(self, report: Measurements, file: str, *filters: str) -> str:
        """The command that writes those of these rows that pass the filters to `file`.csv."""
        options = ["--dataset", self.dataset, *["--new"] * bool(self.new), *filters]
        return command(report, "rows", *options, "-o", f"{file}.csv")

    def sampling(self, report: Measurements) -> str:
        """The command that chooses some of these rows to rate."""
        options = ["--dataset", self.dataset, *["--new"] * bool(self.new and self.scored)]
        return command(report, "sample", *options, "--rows", "200", "-o", "sample.csv")

    def finding(
        self, check: str, severity: Severity, sentence: str, next_command: str, **figures: float
    ) -> Finding:
        if self.new:
            figures["new_rows"] = self.rows
        return Finding(check, self.dataset, severity, sentence, figures, next_command)

    def over_limit(
        self, report: Measurements, check: str, clause: str, next_command: str, **figures: float
    ) -> Finding | None:
        """An alert if the job has a limit of the check's name, and the `share` is above it."""
        limit = report["limits"].get(check)
        if limit is None or figures["share"] <= limit:
            return None
        sentence = f"{clause}, above the limit of {rate(limit)}."
        return self.finding(check, "alert", sentence, next_command, **figures, limit=limit)


def share_of(count: int, whole: int) -> dict[str, float]:
    """The figures of a finding that speaks of so many rows."""
    return {"count": count, "of": whole, "share": count / whole}


def since_figures(onset: Onset) -> dict[str, float]:
    """The flagged shares that bear an onset out."""
    figures = {"share_since": onset["flagged"] / onset["scored"]}
    if onset["scored_before"]:
        figures["share_before"] = onset["flagged_before"] / onset["scored_before"]
    return figures


def watched_datasets(report: Measurements) -> list[str]:
    """Those with no domain. The others are there for comparison."""
    return [name for name, figures in report["datasets"].items() if figures["domain"] is None]


def all_rows(report: Measurements, dataset: str) -> Rows:
    figures, drift = report["datasets"][dataset], report["drift"][dataset]
    return Rows(
        dataset,
        figures["domain"],
        "",
        figures["rows"],
        figures["failed"],
        figures["truncated"],
        figures["flagged"],
        drift["flagged_p_value"],
        drift["distinct"],
        drift["scores"],
        drift["compared_rows"],
        {int(number): rows for number, rows in drift["groups"].items()},
        figures.get("expected_wrong"),
        report["slices"].get(dataset, ()),
        report["classes"].get(dataset),
    )


def new_rows(report: Measurements, dataset: str) -> Rows | None:
    """None if there was no earlier run to compare with, or the dataset has a domain."""
    figures, arrivals = report["datasets"][dataset], report["arrivals"][dataset]
    if figures["domain"] or not arrivals["since"]:
        return None
    return Rows(
        dataset,
        None,
        "new ",
        figures["new"]["rows"],
        arrivals["failed"],
        arrivals["truncated"],
        figures["new"]["flagged"],
        arrivals["flagged_p_value"],
        arrivals["distinct"],
        arrivals["scores"],
        arrivals["compared_rows"],
        {int(number): rows for number, rows in arrivals["groups"].items()},
        arrivals["expected_wrong"],
        arrivals["slices"],
        arrivals["classes"],
    )


def latest_rows(report: Measurements, dataset: str) -> Rows:
    """The new rows where there are such, and otherwise all rows."""
    return new_rows(report, dataset) or all_rows(report, dataset)


def judged_rows(report: Measurements, dataset: str) -> Rows:
    """The rows that the standard checks and the warnings apply to."""
    return (all_rows if report["arrivals"][dataset]["static"] else latest_rows)(report, dataset)


def bad_slices(rows: Rows) -> list[Slice]:
    """An older report has none. Out-of-domain rows are meant to be flagged."""
    bad = (one for one in rows.slices if one.get("above_rate") or one.get("stands_out"))
    return [] if rows.domain == "out" else list(bad)


def watched_rows(report: Measurements, dataset: str) -> Rows:
    """The rows that the job's limits apply to."""
    return (latest_rows if report["limits"]["over"] == "new" else all_rows)(report, dataset)


Test = Callable[[Measurements, Rows], Finding | None]


def on_rows(
    alert: Test | None = None, standard: Test | None = None, warning: Test | None = None
) -> Callable[[Measurements, str], Iterator[Finding]]:
    """Make a check's `find` from up to three tests, of which the first that finds something counts.

    `alert` applies the job's limit to the watched rows of a dataset with no domain. The other two
    get the new rows, and give warnings. That of `standard` becomes an alert if the job has an
    `alert` section. A dataset that has never changed gets the warnings of its first run again.
    """

    def find(report: Measurements, dataset: str) -> Iterator[Finding]:
        watched, is_static = watched_rows(report, dataset), report["arrivals"][dataset]["static"]
        rows = judged_rows(report, dataset)
        if alert and watched.rows and not watched.domain and (fired := alert(report, watched)):
            yield fired
            if watched.new == rows.new:
                return
        if standard and rows.rows and (finding := standard(report, rows)):
            yield finding if is_static else as_standard(report, finding)
        elif warning and rows.rows and (finding := warning(report, rows)):
            yield finding

    return find


def as_standard(report: Measurements, warning: Finding) -> Finding:
    """A standard check's warning, as an alert if the job asks for alerts on its dataset."""
    is_alert = report["limits"]["standard"] and warning.dataset in watched_datasets(report)
    return replace(warning, severity="alert") if is_alert else warning


def least_excess(flag: Flag) -> float:
    """The lowest flagged share that is far enough above the flag rate to matter."""
    return min(EXCESS * flag["rate"], flag["rate"] + EXCESS_POINTS)


def level(datasets: Mapping[str, DatasetFigures]) -> float:
    """The level of each test, which allows for the number of datasets that are tested."""
    return CHANCE / max(1, sum(d["domain"] != "out" for d in datasets.values()))


def is_surprising(report: Measurements, p_value: float | None) -> bool:
    return p_value is not None and p_value <= level(report["datasets"])


def commonest_error(report: Measurements, rows: Rows) -> str:
    of_new = report["arrivals"][rows.dataset].get("errors") if rows.new else None
    errors = of_new or report["datasets"][rows.dataset]["errors"]
    return max(errors, key=errors.__getitem__)
