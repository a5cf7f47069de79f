"""The whole erasure: follow the rows' traces, write each place anew, and commit."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raybatch import files
from raybatch.corpus.layout import listing
from raybatch.pipeline.accept import require_a_run
from raybatch.pipeline.forget import detectors, reports, results, scores
from raybatch.pipeline.forget.traces import Request, Traces
from raybatch.pipeline.rows import of_one_run
from raybatch.store.forgotten import STAGED, Erasure, finish_erasure, is_pending, names_below
from raybatch.store.output import Output

log = logging.getLogger("raybatch")

Found = Counter[tuple[str, str]]  # by place and kind of thing
_UNFINISHED = ("forgotten/", "unfinished erasure")


def forget_rows(output: Output, request: Request) -> Found:
    with _held(output) as check_claim:
        unfinished = Found({_UNFINISHED: int(is_pending(output))})
        finish_erasure(output)
        erasure = Erasure(output, Output(output.path(STAGED)))
        traces = _erase(erasure, request)
        check_claim()
        erasure.commit(traces.hashes)
        finish_erasure(output)
    return unfinished + erasure.found


def check_rows(output: Output, request: Request) -> Found:
    """What `forget_rows` would remove. It takes no claim, so a read-only folder will do."""
    require_a_run(output)
    output.refuse_if_busy()
    if is_pending(output):  # until then the files do not agree with each other
        return Found([_UNFINISHED])
    with of_one_run(output), tempfile.TemporaryDirectory() as scratch:
        _erase(erasure := Erasure(output, Output(scratch), is_trial=True), request)
    return +erasure.found


@contextmanager
def _held(output: Output) -> Iterator[Callable[[], None]]:
    require_a_run(output)
    with output.lease() as lease:
        lease.activity = "forgetting rows"
        yield lease.check


def _erase(erasure: Erasure, request: Request) -> Traces:
    output = erasure.output
    _remove_leftovers(erasure)
    traces = Traces(request, _seeds(output))
    # Each place knows a row by something else, so all are read before any is written.
    score_files = scores.score_files(output)
    for file in score_files:
        file.rows_of(traces)
    reports.follow(output, traces)
    detectors.follow(output, traces)
    results.follow(output, traces, score_files)

    profiles = results.erase(erasure, traces)
    values = scores.erase(erasure, traces, score_files)
    detectors.erase(erasure, traces, profiles)
    reports.erase(erasure, traces, values)
    _warn(output, traces)
    return traces


def _remove_leftovers(erasure: Erasure) -> None:
    """What killed commands left. It may be cut off anywhere, so it is not searched."""
    for name in names_below(erasure.output.root):
        is_draft = files.is_draft(name.rpartition("/")[2]) and not name.startswith(".claims/")
        if is_draft or name.startswith(("work/", f"{STAGED}/")):
            erasure.found["work/ and drafts", "leftover file"] += 1
            erasure.remove(erasure.output.path(name if is_draft else "work"))


def _seeds(output: Output) -> list[int]:
    """By which the job permutes rows."""
    job = output.manifest().get("job", {})
    own = [*detectors.seeds(output), job.get("seed", 0)]
    return list({(seed + n) % 2**32 for seed in own for n in range(job.get("repeats", 1))})


def _warn(output: Output, traces: Traces) -> None:
    request, job = traces.request, output.manifest().get("job", {})
    if unknown := sorted({id_ for _, id_ in request.ids} - traces.met_ids):
        log.warning(
            "No score file or report has the id %s. A row that has left the corpus keeps no id, "
            "so unless it is forgotten already, give its text.",
            listing(unknown, 5),
        )
    corpora = [job.get("fit"), *job.get("datasets", {}).values()]
    has_pairs = traces.met_pairs or any(given and given.get("text_pair") for given in corpora)
    if has_pairs and any(not row.text_pair for row in request.rows):
        log.warning(
            "The job has pairs of texts, and one text alone may not find its pair everywhere. "
            "Give --texts a file with the columns `text` and `text_pair`."
        )
