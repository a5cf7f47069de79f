"""What a submitted job takes with it: the package, the job, and the files it names relatively."""

import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from raybatch import files
from raybatch.cluster import PACKAGE
from raybatch.config import Job, load_job, read_job
from raybatch.config.loading import DATE, parse_date
from raybatch.config.schema import MODEL_KEYS, Key, names_a_corpus
from raybatch.corpus import delta, find_files
from raybatch.errors import JobError
from raybatch.models import adapter_config
from raybatch.user_code import ModuleNotFound, find_function

JOB_FILE = "job.json"
CODE = "./custom-scores"  # no import can mean this folder itself
MAX_BYTES = 90_000_000  # Ray's job server takes 100 MiB at most


@dataclass(frozen=True)
class Bundle:
    job: Job  # with its paths as the cluster will see them
    contents: dict[str, Path]  # the local file behind each name in the archive
    date: str | None = None  # unless the cluster's own will do

    def write(self, archive: Path) -> None:
        settings = self.job.model_dump(mode="json", exclude_unset=True)
        with zipfile.ZipFile(archive, "w") as target:
            # Entries carry no dates, so that Ray knows a bundle that it has been sent before.
            target.writestr(zipfile.ZipInfo(JOB_FILE), json.dumps(settings, indent=1))
            for name, path in sorted(self.contents.items()):
                try:
                    content = path.read_bytes()
                except OSError as error:
                    raise JobError(f"Cannot read {path}: {error.strerror}.") from error
                target.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def bundle(
    job_file: str, overrides: Sequence[str] = (), output: str | None = None, date: str | None = None
) -> Bundle:
    written, located = read_job(job_file, overrides, output), load_job(job_file, overrides, output)
    if not written.output or not _is_the_clusters(written.output):
        given = f"'{written.output}' is relative" if written.output else "there is none"
        raise JobError(
            f"output: {given}, and a submitted job's working folder is deleted when it ends. "
            "Give -o a URI, or an absolute path that all the cluster's nodes share."
        )
    has_code = located.code and not _is_the_clusters(written.code or "")
    if has_code:  # so that both name the same paths
        written = written.model_copy(update={"code": "."})
    places, day = iter(_paths(located)), parse_date(date)
    is_dated = date is not None or any(DATE in path for path in _paths(located))
    contents: dict[str, Path] = {}

    def relocate(key: Key, path: str) -> str:
        here = next(places)
        if key == ("data",):
            return "."  # every path below it is rewritten
        if key == ("code",) and has_code:
            contents.update(_modules(located))
            return CODE
        if _is_the_clusters(path) or path == here:  # a relative path that stays is a hub id
            return path
        is_under_data = names_a_corpus(key) and here == files.absolute(path, located.data or "/")
        if is_under_data and written.data and _is_the_clusters(written.data):
            return files.join(written.data, path)
        found = _find(key, here.replace(DATE, day) if names_a_corpus(key) else here, located)
        has_a_base = key[0] in ("model", "ensemble") and written.model and written.model.adapter
        if key in MODEL_KEYS and not has_a_base:
            contents.update(_relative_base(Path(here)))
        root = next(folder for folder in Path(here).parents if folder.is_dir())
        # Named for the folder it came from, so that like names in two folders stay apart.
        folder = Path("files", files.digest(str(root))[:8])
        contents.update({str(folder / file.relative_to(root)): file for file in found})
        return f"./{folder / Path(here).relative_to(root)}"

    job = written.map_paths(relocate)
    _check_size(list(contents.values()))
    code = {str(file.relative_to(PACKAGE.parent)): file for file in _files_in(PACKAGE)}
    return Bundle(job, contents | code, day if is_dated else None)


def _is_the_clusters(path: str) -> bool:
    return files.is_uri(path) or path.startswith(("/", "~"))


def _paths(job: Job) -> list[str]:
    found = []

    def collect(_: Key, path: str) -> str:
        found.append(path)
        return path

    job.map_paths(collect)
    return found


def _find(key: Key, path: str, job: Job) -> list[Path]:
    """The files of a corpus, a model, a vocabulary or a detector."""
    try:
        if names_a_corpus(key):
            given = job.datasets[key[1]] if key[0] == "datasets" else getattr(job, key[0])
            found = find_files([path], format=given.format)
            if any(map(delta.stamp, found)):
                raise JobError(f"The Delta table {path} cannot be read without its log.")
            return [Path(file.path) for file in found]
        if not Path(path).exists():
            raise JobError(f"There is no file or folder {path}.")
    except JobError as error:
        raise JobError(
            f"{'.'.join(key)}: {error} A relative path is sent from this machine; name what is "
            "on the cluster by its absolute path or URI."
        ) from error
    return _files_in(Path(path))


def _modules(job: Job) -> dict[str, Path]:
    """The modules of its custom scores. One that is not found here may be on the cluster."""
    modules = {}
    for name in job.custom_scores.values():
        with suppress(ModuleNotFound):
            function = find_function(name, job.code)
            for path, _ in function.sources.values():
                modules[str(Path(CODE, path.relative_to(function.folder)))] = path
    return modules


def _relative_base(adapter: Path) -> dict[str, Path]:
    """A base that an adapter names below the working folder lies there on the cluster too."""
    if not (settings := adapter / adapter_config.NAME).is_file():
        return {}
    base = Path(adapter_config.base_of(settings.read_bytes(), str(adapter)).name)
    if not base.parts or base.is_absolute() or ".." in base.parts:
        return {}
    return {
        str(file): file.absolute() for file in _files_in(base) if (base / "config.json").exists()
    }


def _files_in(path: Path) -> list[Path]:
    """Hidden files stay behind: no job reads them, and they are where secrets are kept."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    shown = [p for p in path.iterdir() if not p.name.startswith((".", "__pycache__"))]
    return [file for inner in shown for file in _files_in(inner)]


def _check_size(paths: list[Path]) -> None:
    sizes = {path: path.stat().st_size for path in paths}
    if sum(sizes.values()) > MAX_BYTES:
        raise JobError(
            f"The files that the job names by relative paths come to "
            f"{sum(sizes.values()) / 1e6:,.0f} MB, and {MAX_BYTES / 1e6:.0f} MB can travel with "
            f"it. Put the largest, {max(sizes, key=sizes.__getitem__)}, in object storage or on "
            "the cluster's shared disk, and name it by its URI or absolute path."
        )
