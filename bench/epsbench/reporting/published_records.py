"""Reads and validates the published records in a results directory, and chooses their paths.

New records are stored as `COLLECTION/MODEL/FILE.json`, where MODEL is the slug of the model's name. The flat layout,
`COLLECTION/FILE.json` and for the leaderboard `FILE.json`, is read too, and its records are updated in place.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from epsbench.core.errors import InputError
from epsbench.core.files import slugify
from epsbench.core.records import Evaluation, Record, Training, get_file_name, is_record_file, load_record

LEADERBOARD_COLLECTION = "_leaderboard"  # Users' collections are slugs, so none can have this name.
BASELINES_DIRECTORY = "baselines"


@dataclass(frozen=True)
class StoredRecord:
    record: Record
    paths: list[Path]  # There are several if the collection holds equal copies of the record.


def list_collections(results_directory: Path) -> set[str]:
    """Return the names of the possible collections. Those of the user's own directories hold no records."""
    return {LEADERBOARD_COLLECTION} | {
        path.name for path in results_directory.glob("[!.]*") if path.is_dir() and path.name != BASELINES_DIRECTORY
    }


def load_collection(results_directory: Path, collection: str) -> list[StoredRecord]:
    """Return each record of `collection` once. Raise InputError if two files hold different versions of one."""
    stored: dict[str, StoredRecord] = {}
    for path, record in _iterate_record_files(results_directory, collection):
        first = stored.setdefault(get_file_name(record), StoredRecord(record, []))
        if first.record != record:
            raise InputError(
                f"{first.paths[0]} and {path} are different versions of the same record; delete one of them"
            )
        first.paths.append(path)
    return list(stored.values())


def _iterate_record_files(results_directory: Path, collection: str) -> Iterator[tuple[Path, Record]]:
    directory = results_directory / collection
    for flat_directory in [results_directory, directory] if collection == LEADERBOARD_COLLECTION else [directory]:
        yield from (
            (path, load_record(path)) for path in sorted(flat_directory.glob("[!.]*.json")) if is_record_file(path)
        )
    for path in sorted(directory.glob("[!.]*/[!.]*.json")):
        try:
            if is_record_file(path) and slugify((record := load_record(path)).model.name) == path.parent.name:
                yield path, record
        except (InputError, OSError):
            # An unreadable file is a corrupt record only if `get_file_name` could have named it for this model.
            if re.fullmatch(rf"{re.escape(path.parent.name)}-[a-z0-9-]+-[0-9a-f]{{12}}\.json", path.name):
                raise


def choose_record_paths(record: Record, previous: StoredRecord | None, collection_directory: Path) -> set[Path]:
    """Return the paths at which `record` is stored when it replaces `previous`, which is None for a new record."""
    file_name = get_file_name(record)
    nested_path = collection_directory / slugify(record.model.name) / file_name
    if previous is None:
        return {nested_path}
    if get_file_name(previous.record) == file_name:
        return set(previous.paths)
    # Redaction changed the label or the model's name, so the file is renamed within its layout.
    return {
        nested_path if path.parent.parent == collection_directory else path.with_name(file_name)
        for path in previous.paths
    }


def require_consistent(records: list[Record]) -> None:
    """Raise InputError unless `records` has a matching training and clean evaluation for each of its evaluations."""
    trained_weights = {(record.id, record.model.fingerprint) for record in records if isinstance(record, Training)}
    evaluations = [record for record in records if isinstance(record, Evaluation)]
    clean_evaluations = {_get_key(each): each for each in evaluations if each.role == "clean" and each.n == each.data.n}
    clean_correct = {key: set(clean.survivors()) for key, clean in clean_evaluations.items()}
    for evaluation in evaluations:
        key, model, name = _get_key(evaluation), evaluation.model, f"{evaluation.label} on {evaluation.model.name}"
        if model.training and (model.training, model.fingerprint) not in trained_weights:
            raise InputError(
                f"{name} has no training record for its weights ({get_file_name(evaluation)}). If the model was "
                "retrained, remove the records of its previous weights"
            )
        if key not in clean_evaluations:
            raise InputError(f"{name} has no record of clean accuracy in its collection ({get_file_name(evaluation)})")
        is_deterministic = clean_evaluations[key].outcome.expected_correct is None
        if is_deterministic and not clean_correct[key].issuperset(evaluation.survivors(evaluation.radii[0])):
            raise InputError(
                f"{name} counts images as robust that are misclassified when clean ({get_file_name(evaluation)})"
            )


def _get_key(evaluation: Evaluation) -> tuple[object, ...]:
    return evaluation.model, evaluation.data, evaluation.threat, evaluation.seed
