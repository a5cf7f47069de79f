"""What the search for groups has found. The groups' own rows are the table `groups`."""

from dataclasses import dataclass, field

from raybatch.groups.regions import Region
from raybatch.store.catalog import Catalog


@dataclass(frozen=True)
class FoundGroup:
    id: int
    region: Region
    p_value: float
    expected_share: float
    words: list[int]  # their hashes, the most telling first
    language: str | None = None  # if it is none of the fit rows'


@dataclass(frozen=True)
class Search:
    identity: str  # names the files that were searched and labelled
    groups: list[FoundGroup]  # a row that lies in several belongs to the first
    night: str | None = None  # whose new rows were searched; None if all rows were


@dataclass(frozen=True)
class Groups:
    searches: dict[str, Search] = field(default_factory=dict)  # by dataset
    # Each id with where it was last seen, the longest unseen first.
    regions: list[tuple[int, Region]] = field(default_factory=list)
    last_id: int = 0
    detector: str = ""  # its identity


def read_groups(catalog: Catalog) -> Groups:
    if not (stored := catalog.state.get("groups")):
        return Groups()
    searches = {
        name: Search(
            search["identity"],
            [FoundGroup(**g | {"region": Region(**g["region"])}) for g in search["groups"]],
            search.get("night"),
        )
        for name, search in stored["searches"].items()
    }
    regions = [(number, Region(**region)) for number, region in stored["regions"]]
    return Groups(searches, regions, stored["last_id"], stored["detector"])
