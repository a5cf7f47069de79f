"""The disk that an output folder takes, by part."""

from collections import Counter
from typing import TypedDict

from raybatch import files
from raybatch.store.output import Output


class Size(TypedDict):
    files: int
    bytes: int


class DiskUsage(Size):
    parts: dict[str, Size]  # by folder, the largest first


def disk_usage(output: Output) -> DiskUsage:
    counts, sizes = Counter[str](), Counter[str]()
    for path, size in files.sizes_below(output.root):
        folder, slash, _ = path.partition("/")
        part = folder if slash and not folder.startswith(".") else "other"
        counts[part] += 1
        sizes[part] += size
    parts = {part: Size(files=counts[part], bytes=size) for part, size in sizes.most_common()}
    return DiskUsage(files=counts.total(), bytes=sizes.total(), parts=parts)
