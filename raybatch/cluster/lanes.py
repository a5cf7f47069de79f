"""The items that wait for a gang. Those of one lane need the same weights."""

from collections import deque
from collections.abc import Collection, Sequence

WORTH_JOINING = 8  # items left in a lane; for fewer, loading its weights a second time is no gain


class Lanes:
    def __init__(self, lane_of_item: Sequence[int]) -> None:
        self._lane_of_item = lane_of_item
        self._waiting: dict[int, deque[int]] = {}
        for item, lane in enumerate(lane_of_item):
            self._waiting.setdefault(lane, deque()).append(item)

    def choose(self, own: int | None, manned: Collection[int | None]) -> int | None:
        """A gang stays in its `own` lane, then takes one that no gang has, then helps out."""
        left = {lane: len(items) for lane, items in self._waiting.items() if items}
        if own in left:
            return own
        if free := [lane for lane in left if lane not in manned]:
            return free[0]
        enough = WORTH_JOINING if len(self._waiting) > 1 else 1
        return max((n for n in left if left[n] >= enough), key=left.__getitem__, default=None)

    def left(self, lane: int) -> int:
        return len(self._waiting[lane])

    def take(self, lane: int) -> int:
        return self._waiting[lane].popleft()

    def put_back(self, items: Sequence[int]) -> None:
        for item in reversed(items):
            self._waiting[self._lane_of_item[item]].appendleft(item)
