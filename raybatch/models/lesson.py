"""What fine-tuning is given and what it reports, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pairs:
    texts: list[str]
    references: list[str]

    def __len__(self) -> int:
        return len(self.texts)


@dataclass(frozen=True)
class Lesson:
    training: Pairs
    validation: Pairs
    prompt: str
    epochs: int
    learning_rate: float
    batch_size: int
    max_tokens: int | None  # of an input, and of a reference; None: the model's own window


@dataclass(frozen=True)
class Trained:
    rows: int  # so far, over all epochs


@dataclass(frozen=True)
class Validated:
    epoch: int  # 0 is before training
    loss: float  # nats a reference token
