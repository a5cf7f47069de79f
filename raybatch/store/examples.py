"""The most unusual rows of each score file, kept so that a report needs no corpus.

They hold users' text, so they lie apart from `scores/`, which people share. A score file's
examples are written before it and deleted after it: whichever moment a run is killed at, a score
file that is there has them. They go by its identity, and so stay put when it changes position.
"""

from collections.abc import Iterable

import pyarrow as pa

from raybatch import files
from raybatch.store.output import Output, check_format
from raybatch.store.parts import identity
from raybatch.store.tables import checksum_of, read_table, serialised

FORMAT = 1
FOLDER = "examples"


def write_examples(output: Output, part: str, examples: pa.Table) -> str:
    """Returns their checksum, for the score file to hold."""
    content = serialised(examples.replace_schema_metadata({"format": str(FORMAT)}))
    files.publish(examples_path(output, part), content)
    return checksum_of(content)


def read_examples(output: Output, part: str) -> pa.Table | None:
    """None if they were deleted, or the score file is from before examples were kept."""
    path = examples_path(output, part)
    try:
        examples = read_table(path)
    except FileNotFoundError:
        return None
    check_format({"format": int(examples.schema.metadata[b"format"])}, FORMAT, path)
    return examples


def keep_examples_of(output: Output, parts: Iterable[str]) -> None:
    """Delete the examples of all other score files."""
    wanted = {_place(part) for part in parts}
    datasets = {dataset for dataset, _ in wanted}
    if not wanted:
        files.remove(output.path(FOLDER))
    for dataset in (entry.base_name for entry in files.entries(output.path(FOLDER))):
        if dataset not in datasets:
            files.remove(output.path(FOLDER, dataset))
            continue
        for entry in files.entries(output.path(FOLDER, dataset)):
            if (dataset, entry.base_name) not in wanted:
                files.remove(output.path(FOLDER, dataset, entry.base_name))


def examples_path(output: Output, part: str) -> str:
    return output.path(FOLDER, *_place(part))


def _place(part: str) -> tuple[str, str]:
    *_, dataset, name = files.inner_path(part).split("/")
    return dataset, identity(name).removesuffix(".parquet") + ".arrow"
