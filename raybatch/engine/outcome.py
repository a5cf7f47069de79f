"""What comes of running passes over rows, and how that of several batches is put together."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from raybatch.passes import Pass, PassResult


@dataclass(frozen=True)
class Outcome:
    results: dict[Pass, PassResult]  # the rows that did not fail, in input order; {} if none
    errors: dict[int, str]  # by input position; a row fails for all passes or for none
    seconds: dict[Pass, float] = field(default_factory=dict)  # what each pass would take alone


def gather(
    tokenised: Outcome,  # its errors and seconds
    batches: Iterable[tuple[list[int], Outcome | None]],  # as `run_batches` gives them
    out_of_memory: str,
    on_progress: Callable[[int], None],
) -> Outcome:
    """The outcome of all rows, in input order."""
    errors, seconds = dict(tokenised.errors), tokenised.seconds
    if errors:
        on_progress(len(errors))
    order: list[int] = []
    parts: list[dict[Pass, PassResult]] = []
    for positions, outcome in batches:
        if outcome is None:
            errors[positions[0]] = out_of_memory
        else:
            errors |= {positions[index]: why for index, why in outcome.errors.items()}
            order += [position for position in positions if position not in errors]
            parts += [outcome.results] if outcome.results else []
            seconds = {name: spent + outcome.seconds[name] for name, spent in seconds.items()}
        on_progress(len(positions))
    results = select(parts, np.argsort(order)) if order else {}
    return Outcome(results, dict(sorted(errors.items())), seconds)


def side_by_side(parts: list[tuple[list[int], Outcome]]) -> Outcome:
    """The outcome of a batch whose parts ran at the same time, each on some of its rows."""
    passes = parts[0][1].seconds
    whole = gather(Outcome({}, {}, dict.fromkeys(passes, 0.0)), parts, "", lambda rows: None)
    return replace(whole, seconds={name: whole.seconds[name] / len(parts) for name in passes})


def select(parts: list[dict[Pass, PassResult]], rows: np.ndarray) -> dict[Pass, PassResult]:
    """These rows of the parts, laid end to end."""
    return {
        name: result.concatenate([part[name] for part in parts]).take(rows)
        for name, result in parts[0].items()
    }
