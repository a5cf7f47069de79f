"""Finding a model, and naming its exact weights, without loading it."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from raybatch import files
from raybatch.errors import JobError, RunError, StoreError, access_error
from raybatch.models import hub
from raybatch.models.spec import Weights

Hashed = Mapping[str, str]  # the fingerprints of folders that were read before, by their stamps

_WEIGHTS = (".safetensors", ".bin")
_SETTINGS = (".json", ".model", ".spm", ".txt", ".jinja", ".py")  # configuration, tokenizer, code
# What trainers leave beside a checkpoint, and loading never reads.
_BYSTANDERS = {"training_args.bin", "trainer_state.json", "training.json"}
_REQUEST_BYTES = 32 << 20  # each read of object storage is a request
_LOCKING_S = 60  # a new draft is locked well within this
_TRAIN_AGAIN = "Run its `raybatch train` command again."


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id, a folder or a URI
    revision: str | None  # the hub's commit
    fingerprint: str  # changes with the weights, the configuration and the tokenizer
    stamp: str = field(default="", compare=False)  # of a folder's files, found without reading them

    def fetch(self, *, weights: bool = True) -> Weights:
        """Where transformers can load it. From object storage it is copied, once a machine."""
        if not files.is_uri(self.name):
            return Weights(self.name, self.revision)
        _remove_dead_drafts(self._copy.parent)
        for name, size in _model_files(self.name).items():
            copy = self._copy / name
            is_whole = copy.is_file() and copy.stat().st_size == size
            if not is_whole and (weights or name.endswith(_SETTINGS)):
                _download(files.join(self.name, name), copy)
        return Weights(str(self._copy))

    def confirm(self) -> None:
        """Call after loading. Results of other weights must not be stored under this name."""
        hashed = {self.stamp: self.fingerprint}
        if not self.revision and resolve(self.name, None, hashed).fingerprint != self.fingerprint:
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


def resolve(name: str, revision: str | None = None, hashed: Hashed | None = None) -> Checkpoint:
    """`name` is a hub id, or the absolute path or URI of a folder."""
    if not _is_folder(name):
        commit = hub.commit(name, revision)
        return Checkpoint(name, commit, commit)
    try:
        return _resolve_folder(name, hashed)
    except StoreError:  # it names the folder already
        raise
    except OSError as error:
        raise access_error(f"Cannot read the model folder {name}", error) from error


def _resolve_folder(name: str, hashed: Hashed | None) -> Checkpoint:
    names = _model_files(name)
    if "config.json" not in names or not any(n.endswith(_WEIGHTS) for n in names):
        raise JobError(
            f"There is no model at {name}: expected a folder with config.json and weights, "
            "as `save_pretrained` writes it."
        )
    stamps = {n: files.stamp(files.join(name, n)) for n in names}
    stamp = files.digest(name, stamps)
    if files.is_uri(name):  # hashing would mean downloading
        return Checkpoint(name, None, files.digest(stamps), stamp)
    known = hashed and hashed.get(stamp)
    fingerprint = known or files.digest({n: _hash(Path(name, n)) for n in names})
    return Checkpoint(name, None, fingerprint, stamp)


def resolve_training(name: str, revision: str | None, hashed: Hashed) -> list[list[Checkpoint]]:
    """By seed and epoch, as `raybatch train` writes a classifier; or one checkpoint alone."""
    if _numbered(name, "epoch"):
        raise JobError(
            f"{name} is one seed of a classifier. Name its parent, or one of its epochs."
        )
    if not (seeds := _numbered(name, "seed")):
        return [[resolve(name, revision, hashed)]]
    epochs = {seed: _numbered(files.join(name, f"seed{seed}"), "epoch") for seed in seeds}
    trained = (_epochs_trained(files.join(name, f"seed{seed}")) for seed in seeds)
    last = max(*trained, *(max(found, default=1) for found in epochs.values()))
    grid = []
    for seed in range(max(seeds) + 1):
        for epoch in range(1, last + 1):
            if epoch not in epochs.get(seed, ()):
                raise JobError(
                    f"The classifier {name} lacks seed{seed}/epoch{epoch}: every seed needs a "
                    f"checkpoint for each of the epochs 1 to {last}. {_TRAIN_AGAIN}"
                )
        folders = (files.join(name, f"seed{seed}", f"epoch{e}") for e in epochs[seed])
        grid.append([resolve(folder, None, hashed) for folder in folders])
    return grid


def resolve_first_seed(name: str, revision: str | None, hashed: Hashed) -> Checkpoint:
    """A checkpoint, or the first in a folder that `raybatch train` wrote."""
    return resolve(files.join(name, "seed0") if _numbered(name, "seed") else name, revision, hashed)


def _epochs_trained(seed: str) -> int:
    """By the record that `raybatch train` leaves in a seed's folder; 0 if it did not write it."""
    record = files.join(seed, "training.json")
    if files.exists(record):
        try:
            return int(files.read_json(record).get("epochs", 0))
        except OSError as error:
            raise access_error(f"Cannot read {record}", error) from error
        except (ValueError, TypeError, AttributeError) as error:
            raise JobError(f"Cannot read {record}: {error}. Restore it, or delete it.") from error
    if files.exists(files.join(seed, ".training")):
        raise JobError(f"The training of {seed} has not finished. {_TRAIN_AGAIN}")
    return 0


def _is_folder(name: str) -> bool:
    return files.is_uri(name) or Path(name).is_absolute()


def _numbered(folder: str, prefix: str) -> list[int]:
    names = _listing(folder, of_files=False) if _is_folder(folder) else {}
    return sorted(int(m[1]) for n in names if (m := re.fullmatch(rf"{prefix}(0|[1-9]\d*)", n)))


def _download(path: str, copy: Path) -> None:
    """Not by pyarrow's `download`, which drops the error of a failed write."""
    draft = copy.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with files.open_file(path) as source, draft.open("wb") as target:
            with contextlib.suppress(OSError):  # where there are no locks, no draft is removed
                fcntl.flock(target, fcntl.LOCK_EX)
            shutil.copyfileobj(source, target, _REQUEST_BYTES)
            target.flush()
            os.fsync(target.fileno())
            draft.replace(copy)
    except OSError as error:
        raise RunError(
            f"Cannot copy {path} to {copy.parent} on {socket.gethostname()}: {error}. "
            "Once that is mended, run the same command again."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _remove_dead_drafts(cache: Path) -> None:
    """A download locks its draft before it writes, and a killed one loses the lock."""
    for folder, _, names in os.walk(cache):
        for draft in (Path(folder, name) for name in names if files.is_draft(name)):
            with contextlib.suppress(OSError), draft.open("r+b") as file:
                if (status := draft.stat()).st_size or time.time() - status.st_mtime > _LOCKING_S:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.unlink()


def _model_files(folder: str) -> dict[str, int]:
    """Those that loading may read, with their sizes."""
    sizes = _listing(folder, of_files=True)
    for inner in _listing(folder, of_files=False):
        if inner.endswith("_Pooling"):  # a sentence encoder's
            found = _listing(files.join(folder, inner), of_files=True)
            sizes |= {f"{inner}/{name}": size for name, size in found.items()}
    names = [n for n in sizes if n.endswith(_WEIGHTS + _SETTINGS) and n not in _BYSTANDERS]
    configs = (files.join(folder, name) for name in names if name.endswith("config.json"))
    has_code = any(b'"auto_map"' in files.read_bytes(path) for path in configs)
    return {name: sizes[name] for name in names if has_code or not name.endswith(".py")}


def _listing(folder: str, *, of_files: bool) -> dict[str, int]:
    try:
        return {e.base_name: e.size for e in files.entries(folder) if e.is_file == of_files}
    except OSError as error:
        raise access_error(f"Cannot read the model folder {folder}", error) from error


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
