"""A run's logical date, and whether the run begins a dataset's next night or continues its last.

The date fills `{date}` in corpus paths, and all ages are counted from it.
"""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from raybatch.config import Job
from raybatch.config.loading import DATE, parse_date
from raybatch.config.schema import Key, names_a_corpus
from raybatch.errors import JobError, NoFilesError
from raybatch.store.arrivals import Arrivals, read_arrivals
from raybatch.store.catalog import Catalog

SAME_NIGHT = datetime.timedelta(hours=12)
JITTER = datetime.timedelta(minutes=10)  # by which a scheduler's runs may be early or late


@dataclass(frozen=True)
class Night:
    date: str  # YYYY-MM-DD, so that dates compare as text
    # Whether the run is for this date, by `--date` or `{date}`, and does not just happen on it.
    is_named: bool = False
    dated: frozenset[str] = frozenset()  # the datasets whose paths hold `{date}`

    def is_past(self, date: str | None, days: int | None) -> bool:
        """Whether there is a `date` and a limit, and the date lies more than so many days back."""
        if not (date and days):
            return False
        age = datetime.date.fromisoformat(self.date) - datetime.date.fromisoformat(date)
        return age.days > days


def dated_job(job: Job, date: str | datetime.date | None) -> tuple[Job, Night]:
    """The job with its paths filled in. Without a date, it is today's in UTC."""
    day, keys = parse_date(date), list[Key]()

    def fill(key: Key, path: str) -> str:
        if not (names_a_corpus(key) and DATE in path):
            return path
        keys.append(key)
        return path.replace(DATE, day)

    filled, named = job.map_paths(fill), {key[1] for key in keys if key[0] == "datasets"}
    dated = frozenset(name for name, d in job.datasets.items() if (d.permute or name) in named)
    return filled if keys else job, Night(day, date is not None or bool(dated), dated)


@contextmanager
def telling_late_files(
    job: Job, date: str | datetime.date | None, catalog: Catalog
) -> Iterator[None]:
    """If a path with `{date}` gave rows on another date, it is the rows that are missing."""
    try:
        yield
    except NoFilesError as error:
        day, before = parse_date(date), catalog.state.get("manifest", {}).get("job", {})
        for name, last in read_arrivals(catalog).items():
            for path in job.datasets[name].path if name in job.datasets else ():
                was_read = path.replace(DATE, last.date) in before["datasets"][name].get("path", ())
                if DATE in path and was_read and path.replace(DATE, day) == error.path:
                    raise JobError(
                        f"No rows of {name} have arrived for {day}: there is no file at "
                        f"{error.path}, as there was for {last.date}. Nothing was scored. Check "
                        f"what writes it, and then run the job with `--date {day}`."
                    ) from error
        raise


def night_if_changed(night: Night, first: Arrivals, last: Arrivals) -> Arrivals:
    """The night that follows `last`. `first` is what it would be with no night before it."""
    if night.is_named and night.date < last.date:  # a backfill
        return replace(first, latest=last)
    both = [*dict.fromkeys([last.night, *last.compared])]
    if last.is_open or (night.is_named and night.date == last.date):  # a second try
        first = replace(first, since=last.since, since_date=last.since_date)
        return replace(first, night=last.night, compared=both, is_open=last.is_open)
    compared = both if last.is_blank else [last.night]
    return replace(first, since=last.seen, since_date=last.seen_date, compared=compared)


def night_if_unchanged(night: Night, tonight: Arrivals, last: Arrivals, is_done: bool) -> Arrivals:
    """What takes the place of `tonight` if the dataset has just the rows of `last`.

    They stay new until the next night. Until then it is no outage if the run is a second try: for
    a named date, with another job or detector, or after a run that did not end with `is_done`.
    """
    if tonight.night != last.night and not _is_same_night(night, last, tonight.seen):
        is_static = last.is_static or not last.since
        tonight = replace(tonight, seen=last.seen, seen_date=last.seen_date)
        return replace(tonight, is_unchanged=True, is_idle=True, is_static=is_static)
    is_repeat = is_done and last.settings == tonight.settings and not night.is_named
    last = replace(last, date=tonight.date, settings=tonight.settings, told_by=tonight.told_by)
    is_early = not last.is_unchanged and _is_early(last, tonight.seen)
    return replace(last, is_idle=last.is_unchanged or is_repeat, is_early=is_early)


def _is_early(last: Arrivals, moment: str) -> bool:
    """Whether less than half of the time between the last two nights has passed since.

    A nightly job that is run again by hand has missed no rows, but an hourly one has.
    """
    before, seen, now = map(
        datetime.datetime.fromisoformat, (last.since or last.seen, last.seen, moment)
    )
    return now - seen + JITTER < (seen - before) / 2


def _is_same_night(night: Night, last: Arrivals, moment: str) -> bool:
    """By date. A run that names none may also be the retry of one shortly before midnight."""
    if night.is_named:
        return night.date == last.date
    waited = datetime.datetime.fromisoformat(moment) - datetime.datetime.fromisoformat(last.seen)
    return last.date == moment[:10] or (last.seen[:10] <= last.date and waited <= SAME_NIGHT)
