"""Stores checkpoints on disk: one directory per job, with a manifest, the plan and each worker's state.

A checkpoint is committed when its manifest atomically replaces the previous one. Its state files have new
names and are synced before the rename, and the previous ones are deleted only afterwards. A crash therefore
leaves exactly one complete checkpoint.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import quote

from nes_core.errors import Code, NesError
from nes_core.system.filesystem import fsync_directory

FORMAT_VERSION = 1

_MANIFEST_NAME = "manifest.json"
_TEMPORARY_MANIFEST_NAME = "manifest.draft"
_PLAN_NAME = "plan.pb"
_STATE_FILE_PATTERN = "*.arrow"


class CheckpointRemovedError(NesError):
    """Raised if a running job's checkpoint files were deleted. Unlike a full disk, this is permanent."""


@dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`. The field names are keys of the stored format."""

    job: str
    """A random id that is the same in every attempt of the job."""
    fingerprint: str = ""
    plan: str = ""
    """The SHA-256 of `plan.pb`."""
    checkpoint: int = 0
    """The number of completed checkpoints, which is also the id of the last one."""
    finished: bool = False
    placement: Sequence[str] = ()
    """The host of each plan node, in post-order."""
    states: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The `file` name and `sha256` of each state file, by host."""


class CheckpointDirectory:
    """The parent directory of all jobs' checkpoint directories, locked exclusively until `close`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._use_counts: Counter[str] = Counter()
        with _convert_write_errors(path):
            _create_directory(path)
            self._lock_descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.close()
                raise NesError(Code.CannotWriteCheckpoint, f"{path} is in use by another run") from None

    def open_storage(self, query_id: str) -> CheckpointStorage:
        """Returns the storage for `query_id`. Each reuse of an id within a script gets its own directory."""
        self._use_counts[query_id] += 1
        suffix = f"+{self._use_counts[query_id]}" if self._use_counts[query_id] > 1 else ""
        return CheckpointStorage(self._path / f"query-{quote(query_id, safe='')}{suffix}")

    def close(self) -> None:
        os.close(self._lock_descriptor)


class CheckpointStorage:
    """Reads and writes the latest checkpoint of one job.

    Read failures raise `CannotRestoreCheckpoint` (5100), and write failures `CannotWriteCheckpoint` (5101).
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.plan = b""
        """The serialized optimized plan that the stored states belong to."""
        self._fingerprint = ""
        with _convert_write_errors(directory):
            _create_directory(directory)
        if os.path.lexists(directory / _MANIFEST_NAME) or any(directory.glob(_STATE_FILE_PATTERN)):
            self.manifest = self._read_manifest()
        else:
            # Store the job id first, so that a worker can recognize a killed first attempt as this job's.
            self._commit_manifest(Manifest(uuid.uuid4().hex), {})

    def verify_fingerprint(self, fingerprint: str, plan: bytes) -> None:
        """Raises `CannotRestoreCheckpoint` if the stored fingerprint differs from `fingerprint`.

        Sets `self.plan` to the stored plan, which the stored states require, or to `plan` if there is none.
        """
        if self.manifest.fingerprint not in ("", fingerprint):
            raise self.make_restore_error(
                "it belongs to another query: the text, a schema (declared, or inferred from a file), "
                "an option or a setting differs"
            )
        self._fingerprint, self.plan = fingerprint, plan
        if self.manifest.plan:
            with self._convert_read_errors(_PLAN_NAME):
                self.plan = self._verify_checksum(_PLAN_NAME, self.manifest.plan).read_bytes()

    def get_state_files(self) -> dict[str, Path]:
        """Returns the path of each state file by host, after verifying its checksum."""
        states = self.manifest.states
        return {host: self._verify_checksum(state["file"], state["sha256"]) for host, state in states.items()}

    def save_checkpoint(self, placement: Sequence[str], states: Mapping[str, bytes | None]) -> None:
        """Commits the next checkpoint, with the host of each plan node in `placement`.

        `states` maps each host to its serialized state, or to None to reuse its previous state file.
        """
        checkpoint_id = self.manifest.checkpoint + 1
        entries, files = {}, {} if self.manifest.plan else {_PLAN_NAME: self.plan}
        for index, (host, content) in enumerate(states.items()):
            if content is None:
                entries[host] = self.manifest.states[host]
            else:
                files[name := f"{checkpoint_id}-{index}.arrow"] = content
                entries[host] = {"file": name, "sha256": hashlib.sha256(content).hexdigest()}
        state_names = {entry["file"] for entry in entries.values()}
        retained_names = {_MANIFEST_NAME, _PLAN_NAME, *state_names} - files.keys()
        with _convert_write_errors(self.directory):
            if missing := sorted(name for name in retained_names if not (self.directory / name).exists()):
                message = (
                    f"cannot write a checkpoint: {self.directory / missing[0]} was deleted during the query"
                )
                raise CheckpointRemovedError(Code.CannotWriteCheckpoint, message)
        job, plan = self.manifest.job, hashlib.sha256(self.plan).hexdigest()
        self._commit_manifest(
            Manifest(job, self._fingerprint, plan, checkpoint_id, False, placement, entries), files
        )

    def mark_finished(self) -> None:
        finished = Manifest(self.manifest.job, self._fingerprint, "", self.manifest.checkpoint, finished=True)
        self._commit_manifest(finished, {})
        self._delete_files([_PLAN_NAME])

    def make_restore_error(self, reason: str) -> NesError:
        message = (
            f"cannot resume from {self.directory}: {reason}; to start without state, delete that directory"
        )
        return NesError(Code.CannotRestoreCheckpoint, message)

    def _verify_checksum(self, name: str, sha256: str) -> Path:
        with self._convert_read_errors(name), (path := self.directory / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                raise ValueError("its checksum differs")
        return path

    def _read_manifest(self) -> Manifest:
        with self._convert_read_errors(_MANIFEST_NAME):
            entries = dict(json.loads((self.directory / _MANIFEST_NAME).read_bytes()))
            if (version := entries.pop("format")) != FORMAT_VERSION:
                raise self.make_restore_error(
                    f"it has format {version}, and this version of Nestream reads {FORMAT_VERSION}"
                )
            if entries.pop("sha256") != _compute_checksum(entries):
                raise ValueError("its checksum differs")
            return Manifest(**entries)

    def _commit_manifest(self, manifest: Manifest, files: Mapping[str, bytes]) -> None:
        entries = asdict(manifest)
        text = json.dumps(
            {"format": FORMAT_VERSION, **entries, "sha256": _compute_checksum(entries)}, indent=2
        )
        new_files = {**files, _TEMPORARY_MANIFEST_NAME: f"{text}\n".encode()}
        with _convert_write_errors(self.directory):
            try:
                for name, content in new_files.items():
                    with (self.directory / name).open("wb") as file:
                        file.write(content)
                        file.flush()
                        os.fsync(file.fileno())
                fsync_directory(self.directory)
                (self.directory / _TEMPORARY_MANIFEST_NAME).replace(self.directory / _MANIFEST_NAME)
            except OSError:
                self._delete_files(new_files)
                raise
            self.manifest = manifest
            fsync_directory(self.directory)
        referenced_names = {state["file"] for state in manifest.states.values()}
        state_names = {path.name for path in self.directory.glob(_STATE_FILE_PATTERN)}
        self._delete_files(state_names - referenced_names)

    def _delete_files(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                (self.directory / name).unlink()

    @contextmanager
    def _convert_read_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.make_restore_error(f"cannot read {name} ({error.strerror})") from None
        except (ValueError, LookupError, TypeError) as error:
            raise self.make_restore_error(f"{name} is corrupt ({error})") from None


def _compute_checksum(entries: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def _create_directory(path: Path) -> None:
    # Only the owner may read `path`, because checkpointed state contains the user's rows.
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    fsync_directory(path.parent)


@contextmanager
def _convert_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write a checkpoint to {directory}: {error.strerror}"
        raise NesError(Code.CannotWriteCheckpoint, message) from None
