"""A member's folder: claimed, filled, and finished by its record."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from raybatch import __version__, files
from raybatch.errors import JobError
from raybatch.models.lesson import Lesson

FORMAT = 1
RECORD = "training.json"
CLAIM = ".training"  # marks a folder as ours to overwrite, and names the run that may


@dataclass(frozen=True)
class Member:
    seed: int
    path: str
    validation_loss: list[float]  # before training, then after each epoch
    reused: bool  # finished by an earlier run


@dataclass(frozen=True)
class Recipe:
    """All that shapes a member, besides its seed."""

    kind: str
    model: str  # the fingerprint of the checkpoint that training starts from
    data: str  # digests of the rows
    validation: str
    prompt: str
    epochs: int
    learning_rate: float
    batch_size: int
    max_tokens: int | None

    @classmethod
    def of(cls, kind: str, model: str, lesson: Lesson) -> Self:
        return cls(
            kind,
            model,
            files.digest(lesson.training.texts, lesson.training.references),
            files.digest(lesson.validation.texts, lesson.validation.references),
            lesson.prompt,
            lesson.epochs,
            lesson.learning_rate,
            lesson.batch_size,
            lesson.max_tokens,
        )


@dataclass(frozen=True)
class MemberFolder:
    path: str
    seed: int
    recipe: Recipe

    def finished(self, *, reused: bool = True) -> Member | None:
        """The member, or None if it is yet to be trained. Anything else here is refused."""
        names = {entry.base_name for entry in files.entries(self.path)}
        if RECORD not in names:
            if names and CLAIM not in names:
                raise self._refusal("holds files that `raybatch train` did not write")
            return None
        try:
            record = files.read_json(self._inside(RECORD))
            if record["format"] != FORMAT:
                raise self._refusal(f"has format {record['format']}, and this version {FORMAT}")
            changed = [key for key, value in self._settings().items() if record[key] != value]
            if changed:
                raise self._refusal(f"was trained otherwise (what differs: {', '.join(changed)})")
            member = Member(self.seed, self.path, record["validation_loss"], reused)
            return member if names.issuperset(record["files"]) else None
        except (ValueError, KeyError, TypeError) as error:
            raise self._refusal(f"has a {RECORD} that cannot be read ({error!r})") from error

    def claim(self, run: str) -> None:
        files.publish(self._inside(CLAIM), run.encode())

    def check_claim(self, run: str) -> None:
        claim = self._inside(CLAIM)
        if not files.exists(claim):
            raise JobError(
                f"A worker cannot see {self.path}. Give -o a URI, or a folder that all the "
                "cluster's nodes share."
            )
        if files.read_bytes(claim).decode() != run:
            raise JobError(f"Another `raybatch train` has taken over {self.path}.")

    def publish(self, saved: Path, losses: list[float], notes: dict[str, Any]) -> None:
        """Copy a saved checkpoint here. Nothing loads it until its configuration has arrived."""
        for entry in files.entries(self.path):
            if entry.base_name != CLAIM:
                files.remove(self._inside(entry.base_name))
        names = sorted((f.name for f in saved.iterdir()), key=lambda n: (n == "config.json", n))
        for name in names:
            with pa.memory_map(str(saved / name)) as file:
                files.publish(self._inside(name), file.read_buffer())
        results = {"validation_loss": losses, "files": names, "raybatch": __version__}
        record = {"format": FORMAT} | self._settings() | notes | results
        files.publish_json(self._inside(RECORD), record)

    def _settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self.recipe) | {"seed": self.seed}

    def _inside(self, name: str) -> str:
        return files.join(self.path, name)

    def _refusal(self, fault: str) -> JobError:
        return JobError(f"{self.path} {fault}. Give another -o, or delete that folder.")
