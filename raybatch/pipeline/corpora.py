"""Which rows a job fits on, calibrates on and scores."""

from dataclasses import replace

from raybatch import corpus
from raybatch.config import Job
from raybatch.detector.method import Method
from raybatch.errors import JobError
from raybatch.pipeline.sources import Source, by_file, whole
from raybatch.scores import Learned


def fit_sources(job: Job, method: Method) -> tuple[list[Source], list[Source]]:
    """The rows to fit on, and the rows to calibrate on."""
    recipe = method.recipe
    learned = [score for score in method.fitted if isinstance(score, Learned)]
    labels = any(score.reads_labels for score in learned)
    given = whole("fit", job.fit, job, recipe, labels=labels) if job.fit else None
    fit = []
    if given and method.fitted:
        most = max(s.most_rows for s in learned) if learned == method.fitted else None
        fit = by_file(replace(given, most=most, held_out=None if job.calibration else False))
    if job.calibration:
        calibration = whole("calibration", job.calibration, job, recipe)
        return fit, [replace(calibration, apart_from=tuple(fit))]
    return fit, [replace(given, role="calibration", held_out=True)] if given else []


def dataset_sources(job: Job, method: Method) -> dict[str, list[Source]]:
    read = {
        name: whole(f"datasets.{name}", dataset, job, method.recipe)
        for name, dataset in job.datasets.items()
        if dataset.permute is None
    }
    sources = {name: by_file(source) for name, source in read.items()}
    for name, dataset in job.datasets.items():
        if dataset.top_up:
            own = read[name]
            spare = dataset.model_copy(update={"path": dataset.top_up, "rows": None})
            more = whole(own.role, spare, job, method.recipe)
            if {file.path for file in own.files} & {file.path for file in more.files}:
                raise JobError(f"{own.role}.top_up names a file of its `path`. Leave that one out.")
            more = replace(more, tops_up=(own, *(read[n] for n in job.topped_up_to)))
            schema = corpus.inspect(own.files + more.files, own.layout)
            sources[name] = [replace(source, schema=schema) for source in (*sources[name], more)]
    for name, dataset in job.datasets.items():
        if dataset.permute is not None:
            role = f"datasets.{name}"
            sources[name] = [replace(s, role=role, permute=True) for s in sources[dataset.permute]]
    return {name: sources[name] for name in job.datasets}
