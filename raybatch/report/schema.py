"""The fields of `report.json`, whose reference `make docs` writes from here. Shares are 0..1."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

Basis = Literal["time", "nights"]
Level = Literal["alert", "warning", "ok", "info"]
NoEstimate = Literal["feedback", "unlike_rated"]
Severity = Literal["note", "warning", "alert"]
Value = str | float | bool | None
Pair = TypedDict("Pair", {"in": str, "out": str, "score": str})  # `in` is a keyword


class Flag(TypedDict):
    score: str
    """The score by which rows are flagged."""
    rate: float
    """The false-alarm rate that the job chose."""
    threshold: float | None
    """A row above it is flagged. It is null with too few calibration rows, as are all flags."""
    calibration_rows: int


class RowCounts(TypedDict):
    rows: int
    failed: int
    """Rows that could not be scored."""
    computed: int
    """Rows that went through a model in this run. With no model, those of the changed files."""


class ExpectedWrong(TypedDict):
    """The mean of `p_error`, with a 95% interval that allows for which rows were rated.

    With `rated.weight`, the rows whose answers were rated count by their ratings, and the mean of
    the others is corrected by the weighted errors of `p_error` on the rated rows.

    Where many rows are `outside_rated`, the interval allows for any number of those being wrong.
    """

    share: float
    low: float
    high: float
    rows: NotRequired[int]
    """The number of rows that have a `p_error`."""


class MissingScores(TypedDict):
    """The rows that have some of the job's scores and lack others. They are not among `failed`."""

    rows: int
    scores: dict[str, int]
    """How many of them lack each score."""
    reasons: dict[str, int]
    """The commonest values of `missing_reason`, with their counts."""
    filled: int
    """The rows for which the model gave the log-probabilities that their log lacks."""


class CalibrationBin(TypedDict):
    rows: int
    p_error: float
    """The mean `p_error` of the bin's rows, which should be near their `wrong_share`."""
    wrong_share: float


class ErrorPrediction(TypedDict):
    """How well `p_error` does on the rated rows, by ten-fold cross-validation.

    With `rated.weight`, all but the numbers of rows are weighted.
    """

    rated_rows: int
    wrong_share: float
    auroc: float
    """The chance that a wrong answer has a higher `p_error` than a right one. At 0.5, reviewing by
    it is no better than reviewing at random.
    """
    tpr1: float
    """The share of the wrong answers that are caught at 1% false alarms."""
    prr: float
    """The prediction rejection ratio. It is 1 if setting rows aside by `p_error` removes the wrong
    ones first, and 0 if it does no better than chance.
    """
    ece: float
    """The expected calibration error: the mean gap between `p_error` and the share that is really
    wrong, over ten bins.
    """
    doubt_auroc: float | None
    """For comparison, the AUROC of the mean log-probability alone, or of what stands in for it."""
    signals: list[str]
    calibration: list[CalibrationBin]
    set_aside: list[float]
    """Shares of the rows to set aside, those with the highest `p_error` first."""
    wrong_left: list[float]
    """The share that is wrong among the rest, for each share in `set_aside`."""


class ClassShare(TypedDict):
    name: str
    rows: int
    share: float
    expected: float | None
    """The share among the calibration rows, or else the rated rows. Null with neither."""


class ClassMix(TypedDict):
    classes: list[ClassShare]
    distance: float | None
    """The total variation distance between the classes' shares, among the distinct texts, and the
    expected shares. The verdict warns from 0.1.
    """
    p_value: float | None
    """The p-value of Pearson's test of those shares."""


class NewRows(TypedDict):
    rows: int
    flagged: int | None
    flagged_share: float | None


class Day(TypedDict):
    day: str
    rows: int
    flagged: int


class Onset(TypedDict):
    """When the present run of bad days began. It also counts rows that left the corpus in the last
    90 days, as long as their scores are kept.
    """

    day: str
    basis: Basis
    """`time` if the days are the rows' own, in UTC. Else they are the dates of the `nights` on
    which the rows were new.
    """
    scored: int
    """The scored rows from that day on."""
    flagged: int
    scored_before: int
    """If it is 0, nothing earlier is on record."""
    flagged_before: int


class Late(TypedDict):
    """New rows whose `time` is on a day before both the last run and its latest row.

    The checks judge them with tonight's rows, and the timeline shows them on their own days.
    """

    rows: int
    first_day: str
    last_day: str


class SliceName(TypedDict):
    column: str
    value: Value


class SliceRows(SliceName):
    rows: int


class Slice(SliceRows):
    """The rows with one value in a column of `by`. It is bad if it is `above_rate` or `stands_out`.

    For either, its flagged share must be three times the flag rate, or five points above it.
    """

    scored: int
    flagged: int
    rate_p_value: float
    """The chance of so many flagged texts at the flag rate, corrected for the number of slices.
    It counts a repeated text once, and allows for the threshold being drawn from a sample.
    """
    above_rate: bool
    """Whether that chance is too small to be the explanation."""
    p_value: float
    """The p-value of Fisher's exact test for more flags than the other rows have, multiplied by the
    number of slices.
    """
    stands_out: bool
    """Whether its share is at least half as high again as the other rows', and by that test on the
    distinct texts more so than chance explains.
    """
    onset: NotRequired[Onset | None]
    """When it went bad. It is given for the first 20 bad slices of the rows that the checks judge.
    """
    days: NotRequired[list[Day]]
    """With `onset`, its last 60 days on the same basis."""
    late: NotRequired[Late]
    """With `onset`, its flagged rows that came late, if most did."""


class DatasetFigures(RowCounts):
    domain: str | None
    reused: int
    """Rows that were answered from stored results."""
    truncated: int
    flagged: int | None
    flagged_of_computed: int | None
    """The flagged rows among the `computed` ones."""
    flagged_share: float | None
    failed_share: float | None
    errors: dict[str, int]
    """The commonest reasons why rows failed, with their counts."""
    missing: NotRequired[MissingScores]
    new: NewRows
    """The rows that the last finished run's corpus did not hold.

    A row is known by its text, any logged answer, and its `id` and `time` if the job names them. A
    text that was there 10 times and is there 12 times makes 2 new rows. A run that fails or has no
    readable row does not count. For 12 hours, a run that finds the same rows gives the same figures
    again. A renamed dataset starts anew.
    """
    expected_wrong: NotRequired[ExpectedWrong | None]
    """The estimated share of wrong answers. It is null if no row has a `p_error`, or if
    `no_estimate` gives a reason.
    """
    no_estimate: NotRequired[NoEstimate]
    """Why the ratings give no `expected_wrong`, for all rows or the new ones: they are `feedback`,
    or the job has no `rated.sampling` and the rows are `unlike_rated`.
    """
    outside_rated: NotRequired[int]
    """Rows with a feature that lies beyond its range among the rated rows. A few do so by chance.
    """


class Repeats(TypedDict):
    seeds: list[int]
    auroc: list[float | None]
    mean: float | None
    std: float | None
    tpr1: list[float | None]


class DetectionRow(Pair):
    """Out of domain is the positive class. A dataset gives at most a million evenly spaced rows."""

    auroc: float | None
    """The chance that an out-of-domain row scores above an in-domain row. A tie counts as half."""
    auroc_std: float | None
    """Its standard deviation over 200 bootstrap resamples."""
    tpr1: float | None
    """The share of out-of-domain rows caught at 1% false alarms. It is far noisier than AUROC."""
    aupr: float | None
    """Average precision."""
    fpr95: float | None
    """The share of in-domain rows flagged at a threshold that catches 95% of the others."""
    reason: str | None
    """Why the figures are null, if they are."""
    repeats: NotRequired[Repeats]


class RocPoints(TypedDict):
    fpr: list[float]
    tpr: list[float]


class RocCurve(Pair, RocPoints):
    pass


class Shift(TypedDict):
    mean_percentile: float
    """The rows' mean percentile among the calibration rows, which is 0.5 without drift."""
    ks: float
    """The Kolmogorov-Smirnov distance between the scores of the distinct texts and those of the
    calibration rows.
    """
    ks_p_value: float


class Distinct(TypedDict):
    """The distinct texts on which drift is tested. Beyond 20,000 they are a sample.

    Texts that count as familiar by rule, such as accepted ones, are left out. If the flag's score
    is of the answer, each different answer to a text counts.
    """

    texts: int
    flagged: int
    copies: float
    """How many rows have the text of a flagged row, on average."""


class Distribution(TypedDict):
    """The histogram of the flag's score, as shares of the dataset and of the calibration rows."""

    edges: list[float]
    logarithmic: bool
    rows: list[float]
    calibration: list[float] | None


class DatasetHistory(RowCounts):
    flagged_share: float | None
    mean_percentile: dict[str, float]
    new: NewRows


class EarlierRun(DatasetHistory):
    run: str
    date: str
    ended: str
    model: str | None
    comparable: bool
    """False if the flag's score or threshold was another."""


class Drift(TypedDict):
    flagged_p_value: float | None
    """The chance of at least so many flagged texts without drift. It allows for the threshold
    being drawn from a sample.
    """
    distinct: Distinct
    groups: dict[str, int]
    """The rows in each group by its id, with those of earlier nights."""
    flagged_of_computed_p_value: float | None
    scores: dict[str, Shift]
    """By score, how far the rows have shifted from the calibration rows."""
    compared_rows: int
    """How many rows the shift of the flag's score was measured on. Accepted rows and rows like them
    are left out.
    """
    distribution: Distribution | None
    earlier: list[EarlierRun]
    """Up to 30 earlier runs."""
    since: str | None
    """With `time`, the first day of the current rise. That is a last stretch of days whose flagged
    share is at least twice the calmest stretch's and twice the false-alarm rate.
    """
    onset: Onset | None
    """When the rise began, with its evidence, if too many rows are flagged. It needs no `time`."""
    late: NotRequired[Late]
    """If too many new rows are flagged, those of them that came late, if most did."""


class Arrivals(TypedDict):
    """The figures of a dataset's new rows, with the same names as in `datasets` and `drift`."""

    since: str | None
    """When the rows that the new ones are compared with were first seen. It is null in the first
    run.
    """
    since_date: str | None
    """The date of the run that `since` names. With `--date`, it need not be the day on which it
    ran.
    """
    idle_since: str | None
    """If no file has arrived in this run, when the latest rows were first seen."""
    idle_date: str | None
    """The date of the run that `idle_since` names."""
    latest_date: str | None
    """In a backfill, the later date that has been run already."""
    overdue: bool
    """Whether nothing has arrived, although in the last 30 runs new rows mostly came run after run.
    A rerun that comes well before the next rows are due is not overdue.
    """
    static: bool
    """Whether the dataset has not changed since its first run, on an earlier night."""
    failed: int
    errors: NotRequired[dict[str, int]]
    """The commonest reasons for those failures."""
    missing: NotRequired[MissingScores]
    truncated: int
    flagged_p_value: float | None
    distinct: Distinct
    scores: dict[str, Shift]
    shift: Shift | None
    """How far the flag's score has shifted among the new rows."""
    compared_rows: int
    """How many rows that shift was measured on."""
    expected_wrong: ExpectedWrong | None
    groups: dict[str, int]
    """The new rows in each group, by its id."""
    slices: list[Slice]
    classes: ClassMix | None


class Finding(TypedDict):
    """One thing that one of [the checks](../report.md#findings) has to say."""

    check: str
    dataset: str | None
    """It is null for a note about the whole run."""
    severity: Severity
    """Only an alert changes the exit status."""
    sentence: str
    figures: dict[str, float]
    """What the check measured, such as `share`, and the `limit` or the flag `rate` that it passed.
    `count` is the number of rows that it speaks of, and `of` the number that they are among. A
    finding about the new rows has their number as `new_rows`.
    """
    next_command: str | None
    """A shell command to run next. If there is a `count`, it exports just those rows."""
    slice: NotRequired[SliceName]
    """The slice that it is about."""
    since: NotRequired[str]
    """The first day of the trouble, where that is known."""


class Alert(TypedDict):
    dataset: str
    kind: str
    """The check, which has the name of its limit in the job's `alert`."""
    share: float | None
    """The share that was measured. It is null for `min_rows`, which has `rows`, and for a limit
    that cannot be checked.
    """
    limit: float | None
    """The job's limit, or null for a standard check."""
    rows: NotRequired[int]


class Quality(TypedDict):
    metric: str
    value: float | None
    """The metric over all the rows that have a reference."""
    rows: int
    without_reference: int
    set_aside: list[float]
    curves: dict[str, list[float]]
    """By score, the metric after each share in `set_aside` of its highest rows is left out."""


class LostCharacter(TypedDict):
    character: str
    name: str
    rows: int


class LostCharacters(TypedDict):
    rows: int
    distinct: int
    commonest: list[LostCharacter]


class DoubtfulToken(TypedDict):
    """One of up to five tokens of an answer that had a probability under 30%."""

    position: int
    """Among the answer's tokens, from 0."""
    token: str | None
    probability: float
    start: int | None
    """Where it starts in the answer's text, if the tokens spell that."""


class UnsupportedSentence(TypedDict):
    """One of the three least supported sentences of an answer."""

    start: int
    end: int
    score: float
    text: str
    evidence: str
    """The sentences of the context that come nearest to it."""


class Explained(TypedDict):
    id: int | str | None
    text: str
    """Its first 400 characters."""
    text_pair: str | None
    reason: str
    """[Why the row is unusual](../report.md#unusual-rows), such as `SQL` or `shuffled words`. It is
    empty if no reliable rule applies. A form that 0.2% of the fit rows have is never a reason.
    """
    words: list[str]
    """Up to six words that the fit rows lack."""
    nearest: str | None
    """The nearest of up to 8,192 fit rows. It needs `ood`, and a job with no `detector`."""
    new: bool
    slices: dict[str, Value]
    """Its value in each column of `by`."""
    day: str | None
    """Of its `time`, in UTC."""


class FlaggedRow(Explained):
    group: int | None
    percentile: float
    """Its percentile among the calibration rows, by the flag's score."""
    beyond: float | None
    """How far it is above the highest calibration row, in their standard deviations."""


class FailedRow(TypedDict):
    id: int | str | None
    error: str
    """The kind of error, as the dataset's `errors` names it."""


class Example(Explained):
    output: str | None
    """Up to 8,000 characters in `review` and `least_supported`, and 400 in `examples`."""
    lost: str | None
    """The row's characters that the model loses."""
    truncated: bool
    flagged: bool | None
    p_value: float | None
    signal: str
    """The part of `ood` or `meta` in which the row stands highest, or else the flag's score."""
    scores: dict[str, float | None]
    percentiles: dict[str, float]
    beyond: dict[str, float]
    """For each score in which the row is above every calibration row, by how many of their standard
    deviations.
    """
    doubtful: NotRequired[list[DoubtfulToken]]
    unsupported: NotRequired[list[UnsupportedSentence]]
    samples: NotRequired[list[str]]
    """The first three logged samples, cut as `output` is."""
    prediction: NotRequired[str]
    confidence: NotRequired[float]


class Group(TypedDict):
    id: int
    """The number in the `group` column. A group keeps it while it holds much the same rows as
    before. The folder remembers the last 200 ids, and gives none out twice.
    """
    rows: int
    """Its rows among the new ones."""
    flagged: int
    """How many of those are flagged."""
    expected: float
    """How many rows would lie there without drift. It errs low, because the search picks the region
    that stands out most.
    """
    p_value: float
    """The chance that the search finds so strong a group without drift. It is never below 0.001."""
    words: list[str]
    """Up to five words that are over five times as common here as among the in-domain rows.
    In another language they are long ones, as its commonest words only tell the language.
    """
    language: str | None
    """Its language, such as `French`, if that is not a language of the fit rows."""
    since: str | None
    """The day on which it appeared, if the folder has rows from before then."""
    late: NotRequired[Late]
    """Its rows that came late, if most did."""
    slices: list[SliceRows]
    """Its 20 commonest values in each column of `by`."""
    days: list[Day]
    """With `time`, its last 60 days."""
    examples: list[int | str | None]
    """The ids of its most central rows."""
    texts: list[str]
    """The texts of those rows."""


class Concern(TypedDict):
    level: Level
    dataset: str
    sentence: str


class Verdict(TypedDict):
    level: Level
    """`alert` if an alert fired, or no row of some dataset could be scored.

    `warning` if a finding about the new rows is one. `info` if there is too little to judge by, or
    every dataset has a `domain`. Otherwise `ok`.
    """
    sentence: str
    """The gravest finding about the datasets that have no `domain`."""
    concerns: list[Concern]
    """Every warning and alert about a dataset."""


class ModelChange(TypedDict):
    date: str
    before: str | None
    """The earlier models' names."""
    after: str | None
    changed: list[str]
    """What changed: `weights`, or job keys such as `prompt`."""
    detector: str
    """The earlier detector's folder, within the output."""


class Measurements(TypedDict):
    """The statistics that the checks read. Each `dict` is by dataset."""

    output: str
    """The output folder, without a URI's options."""
    scores: Sequence[str]
    parts: Mapping[str, Sequence[str]]
    """By score, the columns that it is made of."""
    flag: Flag
    datasets: dict[str, DatasetFigures]
    detection: list[DetectionRow]
    """How well each score tells each dataset with `domain: in` from each with `domain: out`."""
    drift: dict[str, Drift]
    """How all of a dataset's rows compare with the calibration rows."""
    notes: list[str]
    """What a reader should know, such as files that were passed over."""
    quality: dict[str, Quality]
    """With a `reference`, how good the model's outputs are."""
    lost_characters: dict[str, LostCharacters]
    examples: dict[str, list[Example]]
    """The most unusual rows, flagged or not."""
    flagged_rows: dict[str, list[FlaggedRow]]
    """The page's table of flagged rows, in which every bad slice has some. The new rows come first.
    `raybatch rows --flagged` gives them all.
    """
    failed_rows: dict[str, list[FailedRow]]
    """The last five rows of each kind of error."""
    groups: dict[str, list[Group]]
    """Up to 20 groups among the new rows. Those that most exceed their expected size come first."""
    roc: list[RocCurve]
    error_prediction: ErrorPrediction | None
    outside_rated: dict[str, float]
    """The share of the new rows that are unlike every rated row. It is given only where it is 10
    points more than the rated rows would lead one to expect.
    """
    review: dict[str, list[Example]]
    """The answers to review first, by `p_error` or else by another score of answers. They are
    taken from the new rows, if there are any.
    """
    least_supported: dict[str, list[Example]]
    """With `ungrounded`, likewise the answers that have the least supported sentences."""
    classes: dict[str, ClassMix]
    """With a classifier, the mix of its predictions."""
    limits: dict[str, Any]
    """The job's `alert` keys that are set, `over`, and whether the `standard` checks alert."""
    arrivals: dict[str, Arrivals]
    """The figures of the new rows alone."""
    timeline: dict[str, list[Day]]
    """With `time`, the latest 3,660 days in UTC that have rows."""
    slices: dict[str, list[Slice]]
    """With `by`, the 100 most surprising values of each column. Counts are exact up to 50,000
    distinct values.
    """
    model_changes: list[ModelChange]
    """Each change of the weights or of a setting that shapes the results."""


class Judgement(TypedDict):
    """What the checks make of the statistics."""

    verdict: Verdict
    findings: list[Finding]
    """The most severe first. `verdict`, `alerts` and `notes` are drawn from them."""
    alerts: list[Alert]
    notes: list[str]
    """What a reader should know, such as files that were passed over."""


class PassCost(TypedDict):
    seconds_a_row: float | None
    scores: list[str]


class Actor(TypedDict):
    members: list[int]
    host: str
    node: str
    pid: int
    gpu: str | None
    device: str
    precision: str
    cores: NotRequired[int]
    kernels: NotRequired[bool]
    """Whether it ran raybatch's C kernels, which `RAYBATCH_KERNELS=0` turns off."""
    compiler_fault: NotRequired[str | None]
    """Why those kernels could not be compiled on its host."""
    versions: NotRequired[dict[str, str]]


class Gang(TypedDict):
    backend: str | None
    actors: list[Actor]


class Agreement(TypedDict):
    difference: float
    tolerance: float


class Cluster(TypedDict):
    executor: str
    gangs: list[Gang]
    rebuilt: int
    """How many gangs of actors were replaced after a fault."""
    agreement: Agreement | None
    """With `resources.verify`, how far the scores of spread members lay from those of one process.
    """


class Timing(TypedDict):
    startup_s: float
    """The time that the other fields leave out, which includes loading `model`."""
    fit_s: float
    """Fitting and calibrating."""
    score_s: float
    """Reading, finding stored results, scoring, writing and finding groups."""
    report_s: float
    total_s: float


class Report(Measurements, Judgement):
    """A run's statistics and findings, with its models, its machines and its timing."""

    format: int
    """The version of this file's format."""
    run: str
    """The run's id."""
    date: str
    """The date that the run was for."""
    ended: str
    model: str | None
    """Each model's name and fingerprint."""
    precision: str
    fit: RowCounts
    calibration: RowCounts
    passes: dict[str, PassCost]
    """The cost of each model pass, by its name. A shared encoding counts for each pass that uses
    it.
    """
    cluster: Cluster
    timing: Timing
