"""Arrow files that go with a score file, in a folder of their own, as they may hold users' text.

A sidecar is written before its score file and deleted after it: whichever moment a run is killed
at, a score file that is there has its own. They go by its identity, and so stay put when it
changes position.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from raybatch import files
from raybatch.store.output import Output, check_format
from raybatch.store.parts import identity
from raybatch.store.tables import checksum_of, read_table, serialised


@dataclass(frozen=True)
class Sidecar:
    folder: str
    format: int

    def path(self, output: Output, part: str) -> str:
        return output.path(self.folder, *_place(part))

    def write(self, output: Output, part: str, table: pa.Table) -> str:
        """Returns its checksum, for the score file to hold."""
        content = serialised(table.replace_schema_metadata({"format": str(self.format)}))
        files.publish(self.path(output, part), content)
        return checksum_of(content)

    def read(self, output: Output, part: str) -> pa.Table:
        table = read_table(path := self.path(output, part))
        check_format({"format": int(table.schema.metadata[b"format"])}, self.format, path)
        return table

    def keep_only(self, output: Output, parts: Iterable[str]) -> None:
        """Delete those of all other score files."""
        wanted = {_place(part) for part in parts}
        datasets = {dataset for dataset, _ in wanted}
        if not wanted:
            files.remove(output.path(self.folder))
        for dataset in (entry.base_name for entry in files.entries(output.path(self.folder))):
            if dataset not in datasets:
                files.remove(output.path(self.folder, dataset))
                continue
            for entry in files.entries(output.path(self.folder, dataset)):
                if (dataset, entry.base_name) not in wanted:
                    files.remove(output.path(self.folder, dataset, entry.base_name))


def _place(part: str) -> tuple[str, str]:
    *_, dataset, name = files.inner_path(part).split("/")
    return dataset, identity(name).removesuffix(".parquet") + ".arrow"
