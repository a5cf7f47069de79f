"""The layout of an output folder, and the manifest that says what state it is in."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, TypedDict, Unpack, cast

from raybatch import files
from raybatch.errors import (
    INTERRUPTED,
    JobError,
    RaybatchError,
    StoreError,
    access_error,
    explained,
)
from raybatch.store.checksums import verified
from raybatch.store.lease import Claim, Lease, in_use, read_claims

log = logging.getLogger("raybatch")

FORMAT = 2
CATALOG = "catalog.json"
LOST_MANIFEST = "manifest.json is missing or damaged, and a run rebuilds it from the store"
_CLAIMS, _REFUSAL = ".claims", "refusal.json"
_RESULTS = re.compile(r".+-[0-9a-f]{24}")  # a folder of the store


class Manifest(TypedDict, total=False):
    """`manifest.json`. A run fills it in as it goes."""

    tool: Literal["raybatch"]
    format: int
    state: Literal["running", "failed", "done"]
    run: str
    date: str  # the run's logical date
    started: str
    ended: str | None
    error: str | None
    exit_status: int  # of the last run that ended
    job: dict[str, Any]  # resolved, with its defaults written out
    models: dict[str, dict[str, str | None]]  # each one's revision and fingerprint
    code: dict[str, str]  # a digest of each custom score's
    hashed: dict[str, str]  # the fingerprints of the model folders, by their files' stamps
    versions: dict[str, str]
    worker_versions: dict[str, dict[str, str]]  # by host, of the last run that had workers
    precision: str
    seeds: list[int]  # of every run that began, since even a killed one leaves permuted rows
    passes: dict[str, dict[str, Any]]  # each one's fingerprint fields
    checked: str  # names the models and settings that were found able to run
    can_answer: dict[str, bool]  # as `ResolvedConfig` has it
    costs: dict[str, list[float]]  # seconds and rows, by pass and fingerprint


@dataclass(frozen=True)
class Status:
    manifest: Manifest
    holder: Claim | None  # the run that is at work in the folder
    report: Any  # what the last run's report.json holds; None if it did not finish
    refusal: Any  # `at` and `error` of a later run that ended before it held the folder

    @property
    def state(self) -> str:
        if self.holder or self.refusal:
            return "running" if self.holder else "refused"
        return "interrupted" if self.manifest["state"] == "running" else self.manifest["state"]

    @property
    def exit_status(self) -> int:
        """That of the last run to end. One that was killed counts as failed."""
        if self.refusal:
            return int(self.refusal.get("exit_status", JobError.exit_status))
        if self.state == "interrupted":
            return 1
        return self.manifest.get("exit_status", 0 if self.holder else 1)


@dataclass(frozen=True)
class Output:
    root: str
    shares_results_of: "Output | None" = None

    def path(self, *names: str) -> str:
        return files.join(self.root, *names)

    @property
    def results_root(self) -> str:
        """The root below which workers write the models' results."""
        return (self.shares_results_of or self).root

    def results(self, partition: str) -> str:
        return files.join(self.results_root, "store", partition)

    def scratch(self, run: str) -> str:
        return self.path("work", run)

    def log(self, run: str) -> str:
        return self.path("logs", f"{run}.log")

    def manifest(self) -> Manifest:
        """Empty for a new folder. Refuses a folder that is not ours to write in."""
        try:
            names = {entry.base_name for entry in files.entries(self.root)}
            if all(name == _CLAIMS or files.is_draft(name) for name in names):
                return {}
            manifest = self.read_json("manifest.json", warns=False)
            if manifest.get("tool") != "raybatch" and names & {"store", CATALOG}:
                manifest = self._rebuilt_manifest()
        except OSError as error:
            raise access_error(f"Cannot use {self.root} as the output folder", error) from error
        if manifest.get("tool") != "raybatch":
            raise JobError(
                f"Cannot use {self.root}: it holds files, and is not a raybatch output folder. "
                "Choose a new or empty one."
            )
        check_format(manifest, FORMAT, self.root)
        return cast(Manifest, manifest)

    def record(self, **changes: Unpack[Manifest]) -> None:
        manifest = {"tool": "raybatch", "format": FORMAT, **self.manifest(), **changes}
        files.publish_json(self.path("manifest.json"), manifest)

    def require_a_run(self) -> None:
        if not self.manifest():
            raise JobError(f"No run has been started in {self.root}.")

    def lease(self, date: str | None = None) -> Lease:
        return Lease(self.path(_CLAIMS), self.root, date)

    def refuse_if_busy(self) -> None:
        """Before anything slow starts. It is `lease` that keeps two runs apart."""
        if self.manifest() and (holder := self._holder()):
            raise in_use(self.root, holder)

    @contextmanager
    def open(self, **manifest: Unpack[Manifest]) -> Iterator[Lease]:
        """Hold the folder for one run, and record how the run ends."""
        with self.lease(manifest.get("date")) as lease:
            manifest |= {"state": "running", "run": lease.run, "ended": None, "error": None}
            self.record(**manifest | {"started": now()})
            files.remove(self.path(_REFUSAL))
            self.tidy()
            try:
                yield lease
            except BaseException as error:
                self._record_failure(error, lease)
                raise
            lease.check()
            self.tidy()
            self.record(state="done", ended=now())

    def record_refusal(self, error: RaybatchError) -> None:
        """For `status`. It lies apart from the manifest, which only a claim's holder may write."""
        with suppress(JobError, StoreError):  # a run of a sound job will report the folder's fault
            if self.manifest() and not self._holder():
                refusal = {"format": FORMAT, "at": now(), "error": error.recorded}
                refusal["exit_status"] = error.exit_status
                try:
                    files.publish_json(self.path(_REFUSAL), refusal)
                except OSError as second:
                    log.warning("Cannot record the refusal in %s: %s", self.root, second)

    def status(self) -> Status:
        self.require_a_run()
        manifest, holder, report = self.manifest(), self._holder(), None
        if manifest["state"] == "done" and not (report := self.read_json("report.json")):
            raise JobError(f"{self.root} has lost its report.json. Run `raybatch report` on it.")
        return Status(manifest, holder, report, self.read_json(_REFUSAL))

    def result_names(self) -> list[str]:
        """Of the store's folders of results."""
        names = (entry.base_name for entry in files.entries(self.results("")))
        return list(filter(_RESULTS.fullmatch, names))

    def read_json(self, *names: str, warns: bool = True) -> dict[str, Any]:
        """Empty if the file is missing or damaged. A run can make any of these again."""
        try:
            return verified(files.read_json(self.path(*names)))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            if warns:
                log.warning("%s is damaged, and is not used.", self.path(*names))
            return {}

    def _rebuilt_manifest(self) -> dict[str, Any]:
        """Results are found by their fingerprints, so only what `auto` meant must be recovered."""
        last = self.read_json(CATALOG, warns=False).get("state", {}).get("manifest", {})
        if not (last or self.result_names()):
            return {}
        rebuilt = {"tool": "raybatch", "format": FORMAT, "state": "failed", "error": LOST_MANIFEST}
        return rebuilt | {key: last[key] for key in ("format", "precision") if key in last}

    def _holder(self) -> Claim | None:
        return next((c for c in read_claims(self.path(_CLAIMS)).values() if c.is_live()), None)

    def _record_failure(self, error: BaseException, lease: Lease) -> None:
        cause = error.recorded if isinstance(error, RaybatchError) else str(error)
        cause = cause if isinstance(error, Exception) else "The run was interrupted."
        status = explained(error).exit_status if isinstance(error, Exception) else INTERRUPTED
        try:
            files.remove(self.scratch(lease.run))  # first, as it frees space on a full disk
            if not lease.is_lost():
                self.tidy()
                self.record(state="failed", ended=now(), error=cause, exit_status=status)
        except OSError as second:
            log.warning("Cannot record the failure in %s: %s", self.root, second)

    def tidy(self) -> None:
        """Delete the scratch files, and what killed writers left. Hold the claim for this."""
        files.remove(self.path("work"))
        files.remove_drafts(self.root, spare=_CLAIMS)


def check_format(stored: dict[str, Any], newest: int, where: str) -> None:
    if stored.get("format") not in range(1, newest + 1):
        raise JobError(
            f"{where} is in format {stored.get('format')}, and this raybatch reads formats up to "
            f"{newest}. Upgrade raybatch; nothing was changed."
        )


def date_of(run: str) -> str | None:
    """The date with which a run's id begins; None for a name that is no id."""
    parts = re.match(r"(\d{4})(\d\d)(\d\d)T", run)
    return parts and "-".join(parts.groups())


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
