"""Is anything wrong with the data, and what? The report's first sentence."""

from collections.abc import Iterator

from raybatch.report.comparison import mean_aurocs, telling_classes
from raybatch.report.groups import named
from raybatch.report.schema import AlertKind, Concern, DatasetFigures, Level, Measurements, Verdict
from raybatch.report.wording import counted, listed, percent, percentile, rate, wrong_clause
from raybatch.scores import SCORES
from raybatch.text import shortened

CHANCE = 0.01  # that one kind of test warns of nothing, over all of a run's datasets and scores
DOUBT = 0.1  # a chance below this is no warning yet, and no all-clear either
LEAST_SHIFT = 0.1  # as a KS distance: with enough rows, any trifle is significant
LEAST_FAILED = 0.01
MOST_ESTIMATES = 4  # of wrong answers, in one verdict


def verdict(report: Measurements) -> Verdict:
    """A `level` with its `sentence`, and all `concerns`, the gravest first.

    The datasets with no domain are what the job watches. Those with one are for comparison, and
    a warning about them leads only if there is nothing else to tell.
    """
    datasets = report["datasets"]
    watched = [name for name, figures in datasets.items() if figures["domain"] is None]
    concerns = [concern for name in datasets for concern in _concerns(report, name)]
    concerns.sort(key=lambda c: (c["level"] != "alert", c["dataset"] not in watched))
    first = concerns[0] if concerns else None
    is_all_there_is = not (watched or mean_aurocs(report["detection"]))
    if first and (first["level"] == "alert" or first["dataset"] in watched or is_all_there_is):
        level, sentence = first["level"], first["sentence"]
    else:
        level, sentence = _all_clear(report, watched) if watched else ("info", _outcome(report))
    return {"level": level, "sentence": sentence, "concerns": concerns}


def _concerns(report: Measurements, name: str) -> Iterator[Concern]:
    figures = report["datasets"][name]
    rows, failed = figures["rows"], figures["failed"]
    limits = {a["kind"]: a["limit"] for a in report["alerts"] if a["dataset"] == name}

    def concern(sentence: str, level: Level = "warning") -> Concern:
        return {"level": level, "dataset": name, "sentence": sentence}

    def against_limit(kind: AlertKind, finding: str, ending: str) -> Concern:
        if kind in limits:
            return concern(f"{finding}, above the limit of {rate(limits[kind])}.", "alert")
        return concern(finding + ending)

    if not rows:
        yield concern(f"{name} has no rows.")
    elif failed == rows:
        yield concern(f"No row of {name} could be scored{_mostly(figures)}", "alert")
    else:
        p_value = report["drift"][name]["flagged_p_value"]
        if "flagged_share" in limits or _is_surprising(report, name, p_value):
            flagged = _flagged(figures["flagged"], rows - failed, f"rows of {name}")
            yield against_limit("flagged_share", f"{flagged} as unfamiliar", _expected(report))
        elif sentence := _quieter_signs(report, name):
            yield concern(sentence)
        if (groups := report["groups"].get(name)) and figures["domain"] != "out":
            largest = max(groups, key=lambda group: group["rows"])
            kinds = (
                f"{len(groups)} new kinds of rows. The largest is"
                if groups[1:]
                else "a new kind of row:"
            )
            share = percent(largest["rows"] / (rows - failed))
            finding = f"{name} has {kinds} {named(largest)}, with {share} of its rows"
            yield against_limit("group_share", finding, ".")
        if "expected_wrong" in limits:
            yield against_limit("expected_wrong", wrong_clause(figures, name), "")
        if outside := report["outside_rated"].get(name):
            yield concern(
                f"{percent(outside)} of the rows of {name} lie outside what the rated rows cover, "
                "so p_error may be off. Rate some of the rows that `outside_rated` marks."
            )
        if figures["domain"] != "out" and (sentence := _class_drift(report, name)):
            yield concern(sentence)
        if "failed_share" in limits or failed >= LEAST_FAILED * rows:
            share = f"{failed:,} of {rows:,} rows of {name} ({percent(failed / rows)})"
            yield against_limit("failed_share", f"{share} could not be scored", _mostly(figures))


def _is_surprising(report: Measurements, name: str, p_value: float | None) -> bool:
    if p_value is None or report["datasets"][name]["domain"] == "out":
        return False
    return p_value < CHANCE / _tested(report)


def _quieter_signs(report: Measurements, name: str) -> str | None:
    """What the share of flags misses: a bad night within a long history, or a shift of all rows."""
    figures, shifts = report["datasets"][name], report["drift"][name]["scores"]
    if figures["domain"] == "out":
        return None
    if _is_surprising(report, name, report["drift"][name]["flagged_of_computed_p_value"]):
        new = figures["rows"] - figures["failed"] - figures["reused"]
        flagged = _flagged(figures["flagged_of_computed"], new, f"new rows of {name}")
        return f"{flagged} as unfamiliar{_expected(report)}"
    shifted = [
        score
        for score, shift in shifts.items()
        if shift["ks"] >= LEAST_SHIFT
        and shift["ks_p_value"] < CHANCE / (_tested(report) * len(shifts))
    ]
    if not shifted:
        return None
    score = max(shifted, key=lambda s: (s == report["flag"]["score"], shifts[s]["ks"]))
    mean = shifts[score]["mean_percentile"]
    if abs(mean - 0.5) < 0.05:
        return f"{name} has drifted: its {score} scores are spread unlike the calibration rows'."
    return (
        f"{name} has drifted: by {score} its rows are {'less' if mean > 0.5 else 'more'} familiar "
        f"than the calibration rows, at percentile {percentile(mean)} on average instead of 50."
    )


def _class_drift(report: Measurements, name: str) -> str | None:
    found = report["classes"].get(name)
    if not found or (found["distance"] or 0) < LEAST_SHIFT:
        return None
    if not _is_surprising(report, name, found["p_value"]):
        return None
    moved = telling_classes(found)[0]
    return (
        f"The mix of predicted classes in {name} has drifted. "
        f"{shortened(moved['name'], 40)} moved most: it has {percent(moved['share'])} of the rows, "
        f"against {percent(moved['expected'] or 0)} usually."
    )


def _all_clear(report: Measurements, watched: list[str]) -> tuple[Level, str]:
    figures, flag = [report["datasets"][name] for name in watched], report["flag"]
    failed = sum(dataset["failed"] for dataset in figures)
    scored = sum(dataset["rows"] for dataset in figures) - failed
    failures = f" {counted(failed, 'row')} could not be scored." if failed else ""
    wrong = [
        f"{wrong_clause(d, n)}."
        for n, d in zip(watched, figures, strict=True)
        if d.get("expected_wrong")
    ]
    if flag["threshold"] is None and wrong:
        return "info", " ".join(wrong[:MOST_ESTIMATES]) + failures
    if flag["threshold"] is None and SCORES[flag["score"]].of_answer:
        return "info", (
            f"Scored {counted(scored, 'answer')} of {listed(watched)}. To learn how many are "
            f"wrong, judge a few hundred and name them under `rated`.{failures}"
        )
    failures = "".join(f" {sentence}" for sentence in wrong[:MOST_ESTIMATES]) + failures
    if flag["threshold"] is None:
        lack = "too few" if flag["calibration_rows"] else "no"
        return "info", (
            f"Scored {counted(scored, 'row')} of {listed(watched)}, but cannot say whether any is "
            f"unusual: there are {lack} calibration rows to flag by.{failures}"
        )
    count = sum(dataset["flagged"] or 0 for dataset in figures)
    flagged = _flagged(count, scored, "rows")
    chances = (report["drift"][name]["flagged_p_value"] for name in watched)
    least_chance = min(chance for chance in chances if chance is not None)
    if count > 2 * flag["rate"] * scored and least_chance < DOUBT:
        scarce = "calibration rows" if flag["calibration_rows"] < scored else "rows"
        return "info", (
            f"Unclear for {listed(watched)}: {flagged}. That is high for a false-alarm "
            f"rate of {rate(flag['rate'])}, but with so few {scarce} it may be chance.{failures}"
        )
    return "ok", (
        f"Nothing unusual in {listed(watched)}: {flagged}, which chance explains at a "
        f"false-alarm rate of {rate(flag['rate'])}.{failures}"
    )


def _outcome(report: Measurements) -> str:
    """Of a job that watches no dataset."""
    if means := mean_aurocs(report["detection"]):
        score, auroc = next(iter(means.items()))
        pairs = sum(row["score"] == score and not row["reason"] for row in report["detection"])
        best = f", the best of {len(means)} scores" if len(means) > 1 else ""
        mean = f"a mean AUROC of {auroc:.3f} over {pairs} pairs"
        figure = mean if pairs > 1 else f"an AUROC of {auroc:.3f}"
        return f"{score} tells out-of-domain rows from in-domain rows with {figure}{best}."
    if not report["datasets"]:
        return "The detector is fitted and saved. The job has no dataset to score."
    rows = sum(dataset["rows"] - dataset["failed"] for dataset in report["datasets"].values())
    return (
        f"Scored {counted(rows, 'row')} of {listed(list(report['datasets']))}. An AUROC needs both "
        "a dataset with `domain: in` and one with `domain: out`."
    )


def _tested(report: Measurements) -> int:
    return sum(figures["domain"] != "out" for figures in report["datasets"].values())


def _flagged(count: int | None, whole: int, rows: str) -> str:
    assert count is not None
    verb = "is" if count == 1 else "are"
    return f"{count:,} of {whole:,} {rows} ({percent(count / whole)}) {verb} flagged"


def _expected(report: Measurements) -> str:
    return f", where up to {rate(report['flag']['rate'])} is normal."


def _mostly(figures: DatasetFigures) -> str:
    return f". Most often: {max(figures['errors'], key=figures['errors'].__getitem__)}."
