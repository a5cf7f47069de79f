"""Several ways to do the same work, run in turn and compared with the first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import isnan
from statistics import median
from typing import Any

from torch import OutOfMemoryError

from benchmarks.trials import Trial

NOISE = 1.05


@dataclass
class Entry:
    """`run` takes one of `settings`. The first turn tries them in order, until one is
    clearly slower, and the others use the fastest.
    """

    name: str  # with {} for the setting
    run: Callable[[Any], Trial]
    settings: Sequence[Any] = (None,)
    trials: list[Trial] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return median(trial.seconds for trial in self.trials)

    @property
    def title(self) -> str:
        return self.name.format(*self.settings)

    @property
    def peak_gb(self) -> float:
        return max(trial.peak_gb for trial in self.trials)

    def take_turn(self) -> None:
        best = None
        for setting in self.settings:
            try:
                trial = self.run(setting)
            except OutOfMemoryError:  # a GPU's, and later settings are larger still
                if not best:
                    raise
                break
            print(f"    {self.name.format(setting)}: {trial.seconds:.2f} s", flush=True)
            if not best or trial.seconds < best.seconds:
                best, self.settings = trial, [setting]
            elif trial.seconds > NOISE * best.seconds:
                break
        self.trials.append(best)


@dataclass(frozen=True)
class Heats:
    """How each heat is held. What is left empty narrows nothing."""

    turns: int = 2
    contenders: Sequence[str] = ()
    precisions: Sequence[str] = ()
    batch_sizes: Sequence[int] = ()
    rows: int | None = None

    def has(self, contender: str, precision: str) -> bool:
        is_named = not self.contenders or contender.lower() in self.contenders
        return is_named and (not self.precisions or precision in self.precisions)


def compared(ours: Entry, theirs: Entry) -> str:
    ratios = [b.seconds / a.seconds for a, b in zip(ours.trials, theirs.trials, strict=True)]
    memory = ours.peak_gb / theirs.peak_gb
    return (
        f"{ours.title} is {theirs.seconds / ours.seconds:.2f} times as fast as {theirs.title} "
        f"({min(ratios):.2f}-{max(ratios):.2f})"
    ) + ("" if isnan(memory) else f", in {memory:.2f} times the memory")


def hold_heat(entries: Sequence[Entry], rows: int, turns: int) -> None:
    if not entries:
        return
    for _ in range(turns):
        for entry in entries:
            entry.take_turn()
    baseline = entries[0]
    print(
        f"  {f'{rows} rows':42}{'rows/s':>8}{'ratio':>7}{'by turn':>13}{'peak GB':>9}{'equal':>7}"
    )
    for entry in entries:
        pairs = list(zip(baseline.trials, entry.trials, strict=True))
        ratios = [theirs.seconds / ours.seconds for theirs, ours in pairs]
        equal = [a == b for x, y in pairs for a, b in zip(x.outputs, y.outputs, strict=True)]
        print(
            f"  {entry.title:42}{rows / entry.seconds:8.3f}"
            f"{baseline.seconds / entry.seconds:7.2f}{f'{min(ratios):.2f}-{max(ratios):.2f}':>13}"
            f"{entry.peak_gb:9.2f}" + (f"{sum(equal) / len(equal):7.1%}" if equal else ""),
            flush=True,
        )
