"""Finding a model, and naming its exact weights, without loading it."""

import hashlib
import os
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

from raybatch import files
from raybatch.errors import JobError, RunError
from raybatch.models.spec import Weights

_WEIGHTS = (".safetensors", ".bin")
_SETTINGS = (".json", ".model", ".spm", ".txt")  # configuration and tokenizer
# What trainers leave beside a checkpoint, and loading never reads.
_BYSTANDERS = {"training_args.bin", "trainer_state.json", "training.json"}


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id, a folder or a URI
    revision: str | None  # the hub's commit
    fingerprint: str  # changes with the weights, the configuration and the tokenizer

    def fetch(self, *, weights: bool = True) -> Weights:
        """Where transformers can load it. From object storage it is copied, once a machine."""
        if not files.is_uri(self.name):
            return Weights(self.name, self.revision)
        folder = self._copy
        folder.mkdir(parents=True, exist_ok=True)
        for name in _model_files(self.name):
            if not (folder / name).exists() and (weights or name.endswith(_SETTINGS)):
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    with files.open_file(files.join(self.name, name)) as source:
                        source.download(f"{scratch}/{name}")
                    Path(scratch, name).replace(folder / name)
        return Weights(str(folder))

    def confirm(self) -> None:
        """Call after loading. Results of other weights must not be stored under this name."""
        if self.revision is None and resolve(self.name).fingerprint != self.fingerprint:
            files.remove(str(self._copy))
            raise RunError(
                f"The files of {self.name} on {socket.gethostname()} are not those that this run "
                "began with. Let nothing write to the folder during a run, and run again."
            )

    @property
    def _copy(self) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cache / "raybatch" / "checkpoints" / self.fingerprint


def locate_model(name: str, base: str) -> str:
    """A name is a folder's if there is one under `base` or it can be no hub id; else a hub id."""
    path = files.absolute(name, base)
    return path if name.startswith(("/", ".", "~")) or ":" in name or Path(path).is_dir() else name


def resolve(name: str, revision: str | None = None) -> Checkpoint:
    """`name` is a hub id, or the absolute path or URI of a folder."""
    if not files.is_uri(name) and not Path(name).is_absolute():
        commit = _hub_commit(name, revision)
        return Checkpoint(name, commit, commit)
    names = _model_files(name)
    if "config.json" not in names or not any(n.endswith(_WEIGHTS) for n in names):
        raise JobError(
            f"There is no model at {name}: expected a folder with config.json and weights, "
            "as `save_pretrained` writes it."
        )
    return Checkpoint(name, None, files.digest({n: _identity(files.join(name, n)) for n in names}))


def _hub_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download  # slow to import, and workers never need it

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except (OSError, ValueError) as error:
        wanted = f"{name} (revision {revision})" if revision else name
        raise JobError(
            f"The model {wanted} is not a folder, and the hub does not serve it. "
            f"Check the name. The hub's client said: {' '.join(str(error).split())}"
        ) from error


def _model_files(folder: str) -> list[str]:
    try:
        names = [entry.base_name for entry in files.entries(folder) if entry.is_file]
    except OSError as error:
        raise JobError(f"Cannot read the model folder {folder}: {error}") from error
    return [n for n in names if n.endswith(_WEIGHTS + _SETTINGS) and n not in _BYSTANDERS]


def _identity(path: str) -> str:
    if files.is_uri(path):  # hashing would mean downloading
        return files.stamp(path)
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
