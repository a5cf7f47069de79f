"""The `groups/` folder: each score file's points, and what the last search found among them."""

from dataclasses import asdict, dataclass, field

from raybatch import files
from raybatch.errors import DamagedError
from raybatch.groups.regions import Region
from raybatch.store.output import Output, check_format
from raybatch.store.sidecars import Sidecar

FORMAT = 1
FOLDER = "groups"
POINTS = Sidecar(f"{FOLDER}/points", format=1)  # one for each row that has no error
_FOUND = (FOLDER, "found.json")


@dataclass(frozen=True)
class FoundGroup:
    id: int
    region: Region
    p_value: float
    expected_share: float
    words: list[str]
    examples: list[int | str | None]  # rows' ids
    texts: list[str]  # of those rows


@dataclass(frozen=True)
class Search:
    identity: str  # names the score files that were searched
    column: str  # that holds the groups' ids
    groups: list[FoundGroup]  # a row that lies in several belongs to the first


@dataclass(frozen=True)
class Found:
    searches: dict[str, Search] = field(default_factory=dict)  # by dataset
    regions: dict[int, Region] = field(default_factory=dict)  # where each id was last seen
    last_id: int = 0
    detector: str = ""  # its identity


def write_found(output: Output, found: Found) -> None:
    searches = {name: asdict(search) for name, search in found.searches.items()}
    regions = [[number, vars(region)] for number, region in found.regions.items()]
    content = [searches, regions, found.last_id, found.detector]
    stored = {"format": FORMAT, "checksum": files.digest(content), "content": content}
    files.publish_json(output.path(*_FOUND), stored)


def read_found(output: Output) -> Found:
    """Empty if the folder has no groups."""
    path = output.path(*_FOUND)
    if not files.exists(path):
        return Found()
    try:
        stored = dict(files.read_json(path))
    except (ValueError, TypeError) as error:
        raise DamagedError(f"{path} is damaged ({error}).") from error
    if "format" in stored:
        check_format(stored, FORMAT, path)
    if stored.get("checksum") != files.digest(stored.get("content")):
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    searches, regions, last_id, detector = stored["content"]
    for search in searches.values():
        groups = (group | {"region": Region(**group["region"])} for group in search["groups"])
        search["groups"] = [FoundGroup(**group) for group in groups]
    return Found(
        {name: Search(**search) for name, search in searches.items()},
        {number: Region(**region) for number, region in regions},
        last_id,
        detector,
    )
