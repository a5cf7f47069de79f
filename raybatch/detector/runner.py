"""A method's models at work in one process. An actor has one of these, and so has a `Detector`."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from raybatch.checkpoints import Checkpoint
from raybatch.detector.lineup import key_of
from raybatch.detector.method import Method
from raybatch.detector.specs import companion_spec, engine_passes, engine_spec
from raybatch.oov import Patched, patch
from raybatch.oov.lost import LostCharacters
from raybatch.passes import Characters, Hypotheses, Pass, PassResult, Samples, Step, pass_of

if TYPE_CHECKING:
    from raybatch.decoding.lock_step import Spread
    from raybatch.engine.companions import Companion
    from raybatch.engine.engine import Engine
    from raybatch.engine.outcome import Outcome
    from raybatch.models.prompt import Prompt


@dataclass(frozen=True)
class Computed:
    results: dict[Step, PassResult]  # the rows that no step failed on, in input order
    errors: dict[int, str]  # by input position
    seconds: dict[Step, float]


class Runner:
    """Holds `model` and its ensemble, and one checkpoint at most for each other kind of model."""

    def __init__(
        self,
        method: Method,
        passes: Collection[Pass],  # to load the weights of `model` and the ensemble for
        device: str,
        *,
        spread: "Spread | None" = None,
        cores: int = 1,
        on_progress: Callable[[int], None] = lambda rows: None,
    ) -> None:
        self._method, self.device = method, device
        self._spread, self._cores, self._on_progress = spread, cores, on_progress
        self._held: dict[str, tuple[Checkpoint, Companion]] = {}
        if own := engine_passes(passes):
            self._engine.load(own)
            for checkpoint in {method.lineup.named["model"], *method.lineup.members}:
                checkpoint.confirm()

    def prepare(self, texts: Sequence[str], pairs: Sequence[str | None], *, permute: bool) -> None:
        """Tokenise the rows of the next `run` for `model`, from another thread."""
        joined = _joined(texts, pairs)
        self._engine.prepare([p.text for p in self._patch(joined)] or joined, permute=permute)

    def run(
        self,
        texts: Sequence[str],
        pairs: Sequence[str | None],
        steps: Collection[Step],
        *,
        permute: bool = False,
    ) -> Computed:
        joined = _joined(texts, pairs)
        done = []
        if own := engine_passes(steps):
            done.append(self._run_engine(joined, own, permute))
        if Pass.CHARACTERS in steps:
            done.append(self._count_lost(joined))
        for group in self._method.companions(steps):
            companion = self._companion(next(iter(group)))
            outcome = companion.run(texts, pairs, set(map(pass_of, group)), permute=permute)
            done.append(_as_steps(outcome, {pass_of(step): step for step in group}))
        return _together(done, len(texts))

    def _run_engine(self, texts: list[str], passes: frozenset[Pass], permute: bool) -> Computed:
        patched = self._patch(texts)
        outcome = self._engine.run([p.text for p in patched] or texts, passes, permute=permute)
        done = _as_steps(outcome, {name: name for name in passes})
        if not patched:
            return done
        patched = [p for position, p in enumerate(patched) if position not in done.errors]
        return replace(done, results={s: _restored(r, patched) for s, r in done.results.items()})

    def _count_lost(self, texts: list[str]) -> Computed:
        prompt, lost_characters = self._reader
        started, patched = time.perf_counter(), self._patch(texts)
        rows = prompt.fill([p.text for p in patched] or texts)
        found = Characters(
            np.array([len(row.ids) for row in rows], np.int32),
            np.array([row.truncated for row in rows]),
            *lost_characters.measure(texts),
            np.array([p.unpatched for p in patched] or [""] * len(texts), object),
        )
        return Computed(
            {Pass.CHARACTERS: found}, {}, {Pass.CHARACTERS: time.perf_counter() - started}
        )

    def _patch(self, texts: list[str]) -> list[Patched]:
        """Empty if the job has no vocabulary."""
        model, vocabulary = self._method.recipe.model, self._method.lineup.vocabulary
        if not (model and vocabulary):
            return []
        return [patch(text, vocabulary, context=model.prompt) for text in texts]

    def _companion(self, step: Step) -> "Companion":
        from raybatch.engine import companions

        key, checkpoint = key_of(step), self._method.lineup.checkpoint(step)
        if key not in self._held or self._held[key][0] != checkpoint:
            self._held.pop(key, None)  # first, as its memory is needed for the next one
            spec = companion_spec(self._method, step)
            loaded = companions.load(pass_of(step), spec, self.device, self._on_progress)
            checkpoint.confirm()
            self._held[key] = checkpoint, loaded
        return self._held[key][1]

    @cached_property
    def _engine(self) -> "Engine":
        from raybatch.engine.engine import Engine

        spec = engine_spec(self._method)
        return Engine(
            spec, self.device, spread=self._spread, cores=self._cores, on_progress=self._on_progress
        )

    @cached_property
    def _reader(self) -> tuple["Prompt", LostCharacters]:
        from raybatch.engine.checks import ModelInfo

        prompt = ModelInfo(engine_spec(self._method, weights=False)).prompt
        if vocabulary := self._method.lineup.vocabulary:
            return prompt, LostCharacters.by_vocabulary(vocabulary)
        return prompt, LostCharacters.by_tokenizer(prompt.tokenizer)


def _joined(texts: Sequence[str], pairs: Sequence[str | None]) -> list[str]:
    return [f"{text} {pair}" if pair else text for text, pair in zip(texts, pairs, strict=True)]


def _as_steps(outcome: "Outcome", steps: Mapping[Pass, Step]) -> Computed:
    results = {steps[name]: result for name, result in outcome.results.items()}
    return Computed(results, outcome.errors, {steps[n]: s for n, s in outcome.seconds.items()})


def _restored(result: PassResult, patched: Sequence[Patched]) -> PassResult:
    if isinstance(result, Hypotheses):
        texts = [p.restore(text) for p, text in zip(patched, result.output, strict=True)]
        return replace(result, output=np.array(texts, object))
    if isinstance(result, Samples):
        rows = [list(map(p.restore, row)) for p, row in zip(patched, result.outputs, strict=True)]
        return replace(result, outputs=np.array(rows, object))
    return result


def _together(parts: Sequence[Computed], rows: int) -> Computed:
    """A row that fails in one part is taken out of all."""
    errors = {position: why for part in parts for position, why in part.errors.items()}
    sound = ~np.isin(np.arange(rows), list(errors))
    results = {
        step: result.take(np.delete(sound, list(part.errors)))
        for part in (parts if sound.any() else ())
        for step, result in part.results.items()
    }
    return Computed(results, errors, {s: t for part in parts for s, t in part.seconds.items()})
