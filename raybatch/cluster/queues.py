"""The tasks that wait for a gang. Those of one queue need the same weights."""

from collections import deque
from collections.abc import Collection, Sequence

WORTH_JOINING = 8  # tasks left in a queue; for fewer, loading its weights a second time is no gain


class Queues:
    def __init__(self, queue_of_task: Sequence[int]) -> None:
        self._queue_of_task = queue_of_task
        self._waiting: dict[int, deque[int]] = {}
        for task, queue in enumerate(queue_of_task):
            self._waiting.setdefault(queue, deque()).append(task)

    def choose(self, own: int | None, served: Collection[int | None]) -> int | None:
        """A gang stays in its `own` queue, then takes one that no gang has, then helps out."""
        left = {queue: len(tasks) for queue, tasks in self._waiting.items() if tasks}
        if own in left:
            return own
        if free := [queue for queue in left if queue not in served]:
            return free[0]
        enough = WORTH_JOINING if len(self._waiting) > 1 else 1
        return max((n for n in left if left[n] >= enough), key=left.__getitem__, default=None)

    def left(self, queue: int) -> int:
        return len(self._waiting[queue])

    def take(self, queue: int) -> int:
        return self._waiting[queue].popleft()

    def put_back(self, tasks: Sequence[int]) -> None:
        for task in reversed(tasks):
            self._waiting[self._queue_of_task[task]].appendleft(task)
