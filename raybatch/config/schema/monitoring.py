"""The job keys that say what is flagged, alerted on, shown and kept."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
)

from raybatch.config.schema.section import Section, Share, Text


def _variable_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):  # the message must not repeat a URL
        raise ValueError("give the name of an environment variable that holds the URL")
    return name


class Flag(Section):
    score: Text | None = Field(default=None, examples=["md_enc"])
    """Chooses the score by which rows are flagged. The default is the first of `scores` that can be
    computed for the calibration rows. With a `classifier` and no `calibration`, `ood_independent`
    is added and takes the place of `ood`.
    """
    rate: Annotated[float, Field(gt=0, lt=1)] = Field(default=0.01, examples=[0.05])
    """Sets the false-alarm rate, which is the share of in-domain rows that may be flagged. A rate
    of 0.01 needs 99 different calibration rows, and 0.05 needs 19. With fewer, nothing is flagged,
    and a job that sets `flag` or an alert on flags, groups or drift is refused.
    """


def _as_share(percentile: float) -> float:
    return percentile / 100 if percentile > 1 else percentile


class Alert(Section):
    """Any `alert` section, even `{}`, turns the [standard checks](../nightly.md#alerts) from
    warnings into alerts. The limits below add alerts of your own.
    """

    standard: bool = Field(default=True, examples=[False])
    """Says whether the standard checks fire alerts. With `false` they only warn, and only the
    limits that you name fire.
    """
    over: Literal["all", "new"] = Field(default="new", examples=["all"])
    """Chooses the rows that your limits apply to. `new` means those that the last finished run did
    not have, and `all` the whole corpus. The standard checks always judge the new rows.
    """
    flagged_share: Share | None = Field(default=None, examples=[0.05])
    """Fires an alert when more than this share of the scored rows is flagged."""
    failed_share: Share | None = Field(default=None, examples=[0.01])
    """Fires an alert when more than this share of the rows could not be scored."""
    group_share: Share | None = Field(default=None, examples=[0.02])
    """Fires an alert when one group holds more than this share of the scored rows."""
    truncated_share: Share | None = Field(default=None, examples=[0.1])
    """Fires an alert when more than this share of the scored rows was too long for a model to read
    whole.
    """
    expected_wrong: Share | None = Field(default=None, examples=[0.2])
    """Fires an alert when more than this share of the answers is probably wrong. It also fires when
    the ratings cannot give that share. It needs `p_error`, and ratings that are not `feedback`.
    """
    mean_percentile: Annotated[float, Field(ge=0, le=100), AfterValidator(_as_share)] | None = (
        Field(default=None, examples=[70])
    )
    """Fires an alert when the rows' scores have drifted upwards, even if few are flagged. It is the
    limit on their mean percentile among the calibration rows, which is 50 without drift. You may
    write 70 or 0.7.
    """
    min_rows: NonNegativeInt | None = Field(default=None, examples=[5000])
    """Fires an alert when a dataset has fewer rows than this."""
    min_flagged: NonNegativeInt = Field(default=0, examples=[10])
    """Keeps a handful of rows from firing an alert. `flagged_share` fires only once this many rows
    are flagged, and `mean_percentile` once this many are scored.
    """
    webhook_env: Annotated[str, AfterValidator(_variable_name)] | None = Field(
        default=None, examples=["RAYBATCH_WEBHOOK"]
    )
    """Names an environment variable that holds the URL of a webhook. A run posts to it once when an
    alert fires, or when the run fails, is interrupted or is refused. Set the variable where the job
    runs, because `submit` does not send its value.

    The body is JSON in the form of Slack's incoming webhooks, with the verdict or the error. The
    URL is never stored or shown. An answer of 429 or 5xx is tried again, up to three times. A post
    that still fails, is redirected or takes over 5 seconds in all gives a warning.
    """


def limits_of(alert: Alert | None) -> dict[str, Any]:
    """What the checks read of a job's `alert` section."""
    return (alert or Alert(standard=False)).model_dump(exclude_none=True, exclude={"webhook_env"})


class Report(Section):
    examples: Annotated[int, Field(ge=0, le=100)] = Field(default=10, examples=[0])
    """Sets how many of each dataset's most unusual rows the reports show. The page's table of
    flagged rows holds 20 times as many. With 0, no row's text, output or id is in the reports,
    `examples/` or `groups/`. The values of `by` columns still are, and `rows/` and `store/` hold
    the texts in any case.
    """


class Retain(Section):
    scores_days: PositiveInt | None = Field(default=None, examples=[90])
    """Keeps a row's id and scores for this many days after the last run that held it. Dated reports
    and logs are kept as long. A dataset with an `id` or a `time` reads the keys of these rows in
    each run, so the limit also keeps runs quick.
    """
    store_days: PositiveInt | None = Field(default=None, examples=[30])
    """Keeps a row's text, answer and model results for this many days after the last run that held
    it.
    """
