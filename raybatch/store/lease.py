"""One run at a time in an output folder, with no need for an atomic rename or a lock.

A run writes a claim of its own and then lists the claims. Of two runs that overlap, at least one
sees the other, on a disk and in S3 alike.

Renewing a claim could bring back one that another run has just taken over. So each claim has a
token beside it that is written only once. A takeover deletes the token, and a renewal looks for it
after writing.
"""

import logging
import os
import random
import socket
import sys
import threading
import time
import uuid
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil

from raybatch import files
from raybatch.errors import JobError, RunError

log = logging.getLogger("raybatch")

RENEW_S = 2
EXPIRY_S = 60
TRIES = 3


@dataclass(frozen=True)
class Claim:
    host: str
    namespace: str  # of `pid`: containers can share a host's name and not its processes
    pid: int
    process_started: float  # tells the holder from a later process with the same id
    renewed: float
    activity: str

    def is_live(self) -> bool:
        if (self.host, self.namespace) != (socket.gethostname(), pid_namespace()):
            return time.time() - self.renewed < EXPIRY_S
        try:
            holder = psutil.Process(self.pid)
            same = abs(holder.create_time() - self.process_started) < 2
            return bool(same and holder.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False


def pid_namespace() -> str:
    if sys.platform != "linux":
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}-{Path('/proc/self/ns/pid').stat().st_ino}"


def read_claims(folder: str) -> dict[str, Claim]:
    claims = {}
    for entry in files.entries(folder):
        if entry.base_name.endswith(".json"):
            path = files.join(folder, entry.base_name)
            try:
                claims[path] = Claim(**files.read_json(path))
            except FileNotFoundError:
                continue  # released since the listing
            except (ValueError, TypeError):  # damaged; a live holder soon writes it again
                claims[path] = Claim("an unknown host", "", 0, 0, entry.mtime.timestamp(), "")
    return claims


def in_use(output: str, holder: Claim) -> JobError:
    return JobError(
        f"{output} is in use by another run (process {holder.pid} on {holder.host}). "
        "Retry the same command when that run has ended, or choose another output."
    )


class Lease:
    """This run's claim: taken on entry, renewed in the background, released on exit."""

    def __init__(self, folder: str, output: str, date: str | None = None) -> None:
        started = datetime.now(UTC)
        # It begins with the logical date, so that logs and history sort and expire by that.
        day = (date or started.date().isoformat()).replace("-", "")
        self.run = f"{day}T{started:%H%M%S%f}-{uuid.uuid4().hex[:6]}"
        self.path = files.join(folder, f"{self.run}.json")
        self.activity = "starting"  # shown by `raybatch status`
        self._folder, self._output = folder, output
        self._lost, self._confirmed = False, 0.0
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep, daemon=True)

    def __enter__(self) -> "Lease":
        for _ in range(TRIES):
            self._confirmed = time.time()
            try:
                self._write()
                files.publish(_token(self.path), b"", durable=False)
            except (NotADirectoryError, PermissionError) as error:
                raise JobError(
                    f"Cannot use {self._output} as the output folder: {error}"
                ) from error
            except OSError:
                _remove(self.path)
                raise
            others = self._others()
            holder = next((claim for claim in others.values() if claim.is_live()), None)
            if holder is None:
                for path in others:
                    _remove(path)
                self._renewer.start()
                return self
            _remove(self.path)
            time.sleep(random.uniform(0, 0.3))  # two runs that start together both step back
        assert holder
        raise in_use(self._output, holder)

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        _remove(self.path)

    def is_lost(self) -> bool:
        if self._is_late():  # this process was stopped, or could not reach the folder
            self._renew()
        return self._lost

    def check(self) -> None:
        if self.is_lost():
            raise RunError(f"This run's claim on {self._output} expired, and another run took it.")

    def _keep(self) -> None:
        while not self._released.wait(RENEW_S):
            try:
                self._renew()
            except OSError as error:
                log.warning("Cannot renew the claim on %s: %s", self._output, error)

    def _renew(self) -> None:
        with self._renewing:
            began = time.time()
            if not self._lost and files.exists(self.path):
                self._write()
                # A run that found this claim expired has written its own, but may not have
                # deleted the token yet. By the time that its claim is gone, it has.
                is_contested = self._is_late() and any(map(Claim.is_live, self._others().values()))
                if not is_contested and files.exists(_token(self.path)):
                    self._confirmed = began
                    return
            self._lost = True
            _remove(self.path)

    def _is_late(self) -> bool:
        return time.time() - self._confirmed > EXPIRY_S / 2

    def _others(self) -> dict[str, Claim]:
        return {p: claim for p, claim in read_claims(self._folder).items() if p != self.path}

    def _write(self) -> None:
        started = psutil.Process().create_time()
        claim = Claim(
            socket.gethostname(), pid_namespace(), os.getpid(), started, time.time(), self.activity
        )
        files.publish_json(self.path, asdict(claim))


def _token(claim: str) -> str:
    before, _, after = claim.rpartition(".json")
    return f"{before}.token{after}"


def _remove(claim: str) -> None:
    files.remove(_token(claim))
    files.remove(claim)
