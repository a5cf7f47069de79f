"""A model as a black box: prompts in, replies out, whether it runs here or behind an endpoint."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from raybatch import checkpoints
from raybatch.errors import JobError

KEY_VARIABLE = "OPENAI_API_KEY"


class Replier(Protocol):
    width: int  # how many prompts it works on at once

    def ask(
        self, prompts: Sequence[str], *, max_tokens: int, temperature: float = 0, samples: int = 1
    ) -> Iterator[tuple[int, str | None]]:
        """`samples` replies to each prompt, in any order, each with its prompt's index.

        A reply ends at its first line break. None stands for one that could not be had.
        """


@dataclass(frozen=True)
class Target:
    """The model to ask. The fields after `endpoint` matter only with one."""

    model: str
    chat: bool = False
    endpoint: str | None = None
    key_variable: str = KEY_VARIABLE
    concurrency: int = 8
    retries: int = 3
    timeout: float = 60
    settings: Mapping[str, Any] = field(default_factory=dict)  # of a request; None leaves one out

    def identity(self) -> list[Any]:
        """All that shapes a reply."""
        if self.endpoint is None:
            return [self._checkpoint().fingerprint, self.chat]
        return [self.model, self.chat, self.endpoint.rstrip("/"), self.settings]

    def open(self, seed: int = 0) -> Replier:
        """Both kinds are imported late: torch and the client are slow to import."""
        if self.endpoint is None:
            from raybatch.models.replies import LocalModel

            return LocalModel(self._checkpoint().fetch(), chat=self.chat, seed=seed)
        from raybatch.oov.endpoint import Endpoint

        if self.key_variable != KEY_VARIABLE and self.key_variable not in os.environ:
            # Not quoted, since it may be a key that was pasted in place of the name.
            raise JobError("--key-variable takes the name of an environment variable that is set.")
        return Endpoint(self.endpoint, self)

    def _checkpoint(self) -> checkpoints.Checkpoint:
        return checkpoints.resolve(checkpoints.locate_model(self.model, "."))
