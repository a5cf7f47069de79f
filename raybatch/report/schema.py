"""The fields of `report.json`, which docs/jobs.md and docs/report.md explain. Shares are 0..1."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

from raybatch.store.detectors import ModelChange

Level = Literal["alert", "warning", "ok", "info"]
AlertKind = Literal[
    "min_rows",
    "flagged_share",
    "failed_share",
    "group_share",
    "truncated_share",
    "expected_wrong",
    "mean_percentile",
]
Pair = TypedDict("Pair", {"in": str, "out": str, "score": str})  # `in` is a keyword


class Flag(TypedDict):
    score: str
    rate: float
    threshold: float | None  # None with too few calibration rows, as is every count of flags
    calibration_rows: int


class RowCounts(TypedDict):
    rows: int
    failed: int
    computed: int


class ExpectedWrong(TypedDict):
    share: float
    low: float
    high: float


class CalibrationBin(TypedDict):
    rows: int
    p_error: float  # their mean
    wrong_share: float


class ErrorPrediction(TypedDict):
    rated_rows: int
    wrong_share: float
    auroc: float
    tpr1: float
    prr: float
    ece: float
    doubt_auroc: float | None  # of the mean log-probability or the confidence alone
    signals: list[str]
    calibration: list[CalibrationBin]
    set_aside: list[float]
    wrong_left: list[float]  # for each of `set_aside`


class ClassShare(TypedDict):
    name: str
    rows: int
    share: float
    expected: float | None  # None with no in-domain rows to compare with, as are the two below


class ClassMix(TypedDict):
    classes: list[ClassShare]
    distance: float | None  # the total variation
    p_value: float | None


class NewRows(TypedDict):
    rows: int
    flagged: int | None
    flagged_share: float | None


class Day(TypedDict):
    day: str
    rows: int
    flagged: int


class Slice(TypedDict):
    column: str
    value: str | float | bool | None
    rows: int
    flagged: int
    p_value: float


class DatasetFigures(RowCounts):
    domain: str | None
    reused: int
    truncated: int
    flagged: int | None
    flagged_of_computed: int | None
    flagged_share: float | None
    failed_share: float | None
    errors: dict[str, int]
    new: NewRows
    expected_wrong: NotRequired[ExpectedWrong | None]  # with p_error; None if no row has one
    outside_rated: NotRequired[int]


class Repeats(TypedDict):
    seeds: list[int]
    auroc: list[float | None]
    mean: float | None
    std: float | None
    tpr1: NotRequired[list[float | None]]  # a folder from an earlier release lacks it


class DetectionRow(Pair):
    auroc: float | None
    auroc_std: float | None
    tpr1: float | None
    aupr: float | None
    fpr95: float | None
    reason: str | None  # why the others are None
    repeats: NotRequired[Repeats]


class RocPoints(TypedDict):
    fpr: list[float]
    tpr: list[float]


class RocCurve(Pair, RocPoints):
    pass


class Shift(TypedDict):
    mean_percentile: float
    ks: float
    ks_p_value: float


class Distribution(TypedDict):
    edges: list[float]
    logarithmic: bool
    rows: list[float]
    calibration: list[float] | None


class DatasetHistory(RowCounts):
    flagged_share: float | None
    mean_percentile: dict[str, float]
    new: NotRequired[NewRows]  # a run of an earlier release lacks it


class EarlierRun(DatasetHistory):
    run: str
    date: str
    ended: str
    model: str | None
    comparable: bool


class Drift(TypedDict):
    flagged_p_value: float | None
    flagged_of_computed_p_value: float | None
    scores: dict[str, Shift]
    distribution: Distribution | None
    earlier: list[EarlierRun]
    since: str | None  # the first day of the current rise


class Arrivals(TypedDict):
    """More on a dataset's new rows."""

    since: str | None  # when the rows that they are compared with were first seen; None at first
    idle_since: str | None  # when they were first seen themselves, if no file has arrived since
    failed: int
    truncated: int
    flagged_p_value: float | None
    shift: Shift | None  # of the flag's score
    expected_wrong: ExpectedWrong | None
    groups: dict[str, int]  # rows, by id
    slices: list[Slice]


class Alert(TypedDict):
    dataset: str
    kind: AlertKind
    share: float | None  # None for `min_rows`, which has `rows`
    limit: float
    rows: NotRequired[int]


class Quality(TypedDict):
    metric: str
    value: float | None
    rows: int
    without_reference: int
    set_aside: list[float]
    curves: dict[str, list[float]]


class LostCharacter(TypedDict):
    character: str
    name: str
    rows: int


class LostCharacters(TypedDict):
    rows: int
    distinct: int
    commonest: list[LostCharacter]


class DoubtfulToken(TypedDict):
    position: int  # among the answer's tokens, from 0
    token: str | None
    probability: float
    start: int | None  # in the answer's text, if its tokens spell it


class Explained(TypedDict):
    id: int | str | None
    text: str
    text_pair: str | None
    reason: str
    words: list[str]  # that are to blame
    nearest: str | None  # the text of a fit row


class FlaggedRow(Explained):
    new: bool
    group: int | None
    percentile: float  # by the flag's score
    beyond: float | None  # the highest calibration row, in their standard deviations


class FailedRow(TypedDict):
    id: int | str | None
    error: str  # its kind, as in `errors`


class Example(Explained):
    output: str | None
    lost: str | None
    truncated: bool
    flagged: bool | None
    p_value: float | None
    signal: str
    scores: dict[str, float | None]
    percentiles: dict[str, float]
    beyond: dict[str, float]  # as a flagged row's, for the columns in which it is
    doubtful: NotRequired[list[DoubtfulToken]]
    prediction: NotRequired[str]
    confidence: NotRequired[float]


class Group(TypedDict):
    id: int
    rows: int
    expected: float
    p_value: float
    words: list[str]
    examples: list[int | str | None]  # rows' ids
    texts: list[str]  # of those rows


class Concern(TypedDict):
    level: Level
    dataset: str
    sentence: str


class Verdict(TypedDict):
    level: Level
    sentence: str
    concerns: list[Concern]


class Measurements(TypedDict):
    """What the verdict is drawn from. Each `dict` is by dataset."""

    scores: Sequence[str]
    parts: Mapping[str, Sequence[str]]
    flag: Flag
    datasets: dict[str, DatasetFigures]
    detection: list[DetectionRow]
    drift: dict[str, Drift]
    alerts: list[Alert]
    notes: list[str]
    quality: dict[str, Quality]
    lost_characters: dict[str, LostCharacters]
    examples: dict[str, list[Example]]
    flagged_rows: dict[str, list[FlaggedRow]]
    failed_rows: dict[str, list[FailedRow]]
    groups: dict[str, list[Group]]
    roc: list[RocCurve]
    error_prediction: ErrorPrediction | None
    outside_rated: dict[str, float]  # the share, where it is far more than among the rated rows
    review: dict[str, list[Example]]
    classes: dict[str, ClassMix]
    limits: dict[str, Any]  # the job's `alert` keys that are set, and `over`
    arrivals: dict[str, Arrivals]
    timeline: dict[str, list[Day]]
    slices: dict[str, list[Slice]]
    model_changes: list[ModelChange]


class Findings(Measurements):
    """What the score files say."""

    verdict: Verdict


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
    agreement: Agreement | None


class Timing(TypedDict):
    startup_s: float
    fit_s: float
    score_s: float
    report_s: float
    total_s: float


class Report(Findings):
    """The findings, and what only their run can know."""

    format: int
    run: str
    date: str  # the logical one
    ended: str
    model: str | None  # each model's name and fingerprint
    precision: str
    fit: RowCounts
    calibration: RowCounts
    passes: dict[str, PassCost]
    cluster: Cluster
    timing: Timing
