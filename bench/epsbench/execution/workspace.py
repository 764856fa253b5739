"""The workspace: results are stored by cache key, written atomically, and computed under a lock.

trainings/KEY/    weights.safetensors and training.json once finished; checkpoint.pt until then
shards/KEY.json   an attack's outcome on a range of images
inputs/KEY.json   the digests of the files that a user's plugin read for that training or shard
records/          the records that runs have assembled from the above

Reading never changes the workspace. A corrupt file is reported and treated as absent, and its job replaces it.
"""

import logging
import re
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from epsbench.core.errors import InputError
from epsbench.core.files import PARTIAL_SUFFIX
from epsbench.core.records import Record, Shard, Training, get_file_name, load_record, load_records
from epsbench.core.user_code.file_reads import are_files_unchanged
from epsbench.core.versioned_file import NewerFormatError, VersionedFile

log = logging.getLogger(__name__)


class _InputDigests(VersionedFile):
    files: dict[str, str]


class Workspace:
    def __init__(self, directory: Path) -> None:
        self.directory = directory.expanduser()
        self._reported_paths: set[Path] = set()

    def create_directories(self) -> None:
        try:
            (self.directory / "locks").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot use {self.directory} as the workspace: {error.strerror}") from None

    def require_workspace(self) -> None:
        """Raise InputError unless epsbench has stored work here. An archive may omit the empty `locks` directory."""
        if not ((self.directory / "locks").is_dir() or self._list_training_directories() or self.list_records()):
            raise InputError(f"{self.directory} is not a workspace; name one with --out")

    def get_lock(self, key: str) -> FileLock:
        """Return the lock that the job `key` holds while it runs. The system releases it if the process dies."""
        return FileLock(self.directory / "locks" / f"{key}.lock")

    def get_weights_path(self, key: str) -> Path:
        return self.directory / "trainings" / key / "weights.safetensors"

    def get_training_path(self, key: str) -> Path:
        return self.get_weights_path(key).with_name("training.json")

    def get_checkpoint_path(self, key: str) -> Path:
        return self.get_weights_path(key).with_name("checkpoint.pt")

    def get_shard_path(self, key: str) -> Path:
        return self.directory / "shards" / f"{key}.json"

    def get_shard_examples_path(self, key: str) -> Path:
        return self.get_shard_path(key).with_suffix(".npy")

    def get_examples_path(self, record: Record) -> Path:
        return (self.directory / "examples" / get_file_name(record)).with_suffix(".npz")

    def get_log_path(self, key: str) -> Path:
        return self.directory / "logs" / f"{key}.txt"

    def list_records(self) -> list[Record]:
        return load_records(self.directory / "records")

    def list_training_keys(self) -> set[str]:
        """Return the keys of the trainings that have a record or a checkpoint."""
        keys = (directory.name for directory in self._list_training_directories())
        return {key for key in keys if self.get_training_path(key).exists() or self.get_checkpoint_path(key).exists()}

    def require_records(self) -> list[Record]:
        """Return the records, or raise InputError if there are none."""
        records = self.list_records()
        if not records:
            raise InputError(
                f"{self.directory} holds no records; run `bench run` first, or name a workspace with --out"
            )
        return records

    def load_training(self, key: str) -> Training | None:
        """Return the record of the training `key` if it is finished and current, and its files are intact."""
        record = self._load_if_intact(Training.load, self.get_training_path(key))
        if record is None or not self._are_inputs_current(key):
            return None
        weights_path = self.get_weights_path(key)
        try:
            safe_open(weights_path, "numpy")
        except (OSError, SafetensorError):
            self._report_corruption(weights_path, f"{weights_path} is missing or truncated")
            return None
        return record

    def load_shard(self, key: str, with_examples: bool = False) -> Shard | None:
        """Return the shard `key` if it is current and intact, and has its examples if `with_examples`."""
        if with_examples and not self.get_shard_examples_path(key).exists():
            return None
        shard = self._load_if_intact(Shard.load, self.get_shard_path(key))
        return shard if shard and self._are_inputs_current(key) else None

    def has_shard(self, key: str, with_examples: bool = False) -> bool:
        return self.load_shard(key, with_examples) is not None

    def save_record(self, record: Record) -> None:
        """Store `record`, unless an equal one is stored."""
        path = self.directory / "records" / get_file_name(record)
        if self._load_if_intact(load_record, path) != record:
            record.save(path)

    def add_input_digests(self, key: str, digests: dict[str, str]) -> None:
        """Add `digests`, by path, to the inputs of the work `key`. Call it before saving what depends on them."""
        stored = self._load_if_intact(_InputDigests.load, self._get_inputs_path(key)) or _InputDigests(files={})
        if digests.keys() - stored.files.keys():
            _InputDigests(files=digests | stored.files).save(self._get_inputs_path(key))

    def discard_if_stale(self, key: str) -> None:
        """Delete the work `key` if one of its input files has changed. Call it with the job's lock held."""
        if self._are_inputs_current(key):
            return
        for get_path in (self.get_training_path, self.get_checkpoint_path, self.get_shard_path, self._get_inputs_path):
            get_path(key).unlink(missing_ok=True)

    def invalidate_training(self, key: str) -> None:
        """Mark the training `key` as unfinished."""
        self.get_training_path(key).unlink(missing_ok=True)

    def drop_checkpoints(self) -> int:
        """Delete the checkpoints and partial files of the trainings that are not running. Return the bytes freed."""
        freed_bytes = 0
        for directory in self._list_training_directories():
            try:
                with self.get_lock(directory.name).acquire(timeout=0):
                    for path in [*directory.glob("checkpoint.pt"), *directory.glob(f".*{PARTIAL_SUFFIX}")]:
                        freed_bytes += path.stat().st_size
                        path.unlink()
            except Timeout:
                log.warning("training %s is running, so its checkpoint is kept", directory.name)
        return freed_bytes

    def _list_training_directories(self) -> list[Path]:
        return [path for path in self.directory.glob("trainings/*") if re.fullmatch("[0-9a-f]{20}", path.name)]

    def _get_inputs_path(self, key: str) -> Path:
        return self.directory / "inputs" / f"{key}.json"

    def _are_inputs_current(self, key: str) -> bool:
        """Return whether every file that a plugin read for the work `key` is known to be unchanged."""
        path = self._get_inputs_path(key)
        if not path.exists():
            return True
        stored = self._load_if_intact(_InputDigests.load, path)
        return stored is not None and are_files_unchanged(stored.files)

    def _load_if_intact[F: VersionedFile](self, load: Callable[[Path], F], path: Path) -> F | None:
        """Return `load(path)`, or None if the file is absent or corrupt. A file of a newer format raises."""
        if not path.exists():
            return None
        try:
            return load(path)
        except NewerFormatError:
            raise
        except InputError as error:
            self._report_corruption(path, str(error))
            return None

    def _report_corruption(self, path: Path, message: str) -> None:
        if path not in self._reported_paths:
            self._reported_paths.add(path)
            log.warning("%s. It will be recomputed.", message)


def get_timestamp() -> str:
    """Return the current time as records store it."""
    return datetime.now(UTC).isoformat(timespec="seconds")
