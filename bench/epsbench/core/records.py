"""The schema of the JSON files that a run stores. Reports are derived from these records alone.

Each field name is a stored JSON key, and cannot change without a new format. In every file, `created` is the UTC time
at which the work finished, in ISO 8601, and `machine` describes where it ran.
"""

import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from epsbench.core.files import compute_digest, slugify
from epsbench.core.roles import ROLE_TRAITS, Role, RoleTraits
from epsbench.core.threats import Radius, Threat
from epsbench.core.versioned_file import NEWEST_FORMAT, FrozenModel, VersionedFile, read_fields


def _make_omitted_field() -> Any:
    """Return a field that format 1 lacks, and that is therefore not written while it is None."""
    return Field(default=None, exclude_if=lambda value: value is None)


class AttackFile(VersionedFile):
    """A file with the outcome of an attack. It has format 1 unless it has a field that format 2 added."""

    backend: str | None = _make_omitted_field()
    """The runtime backend of the attacked model. Several, as after a fallback, are joined by "+"."""

    @model_validator(mode="before")
    @classmethod
    def _set_format(cls, fields: Any) -> Any:
        is_new = isinstance(fields, dict) and any(map(fields.get, ("backend", "class_names", "published")))
        return {"format": NEWEST_FORMAT, **fields} if is_new else fields


def join_backend_names(backends: Iterable[str | None]) -> str | None:
    """Return the `backend` of a result whose parts have `backends`, where None is a part of format 1."""
    values = set(backends)
    if not any(values):
        return None
    return "+".join(sorted({name for value in values for name in (value or "unknown").split("+")}))


class PluginInfo(FrozenModel):
    """An attack or a defense: its registered `name`, its class's `version`, and its resolved `settings`."""

    name: str
    version: int
    settings: dict[str, Any]


class Machine(FrozenModel):
    """The CPU or GPU model (`device`), torch's CPU thread count, and the `versions` of Python and of key packages."""

    device: str
    threads: int
    versions: dict[str, str]


class DataInfo(FrozenModel):
    """The subset of the data set `name` that a run used. It has `n` images, and the data set has `classes` classes."""

    name: str
    sha256: str
    """The digest of the subset's images, labels and indices."""
    n: int
    classes: int


class ModelInfo(FrozenModel):
    name: str
    family: str
    """A digest that is equal for models that differ only in their training seed."""
    fingerprint: str
    """The digest of the weights, the model's code and its input normalization."""
    weights_sha256: str
    """The digest of the tensors in the state dict, not of the file that stores them."""
    scale: str
    """The architecture and the training budget, as text. Only models with equal `scale` are ranked together."""
    training: str | None = None
    """The `id` of the model's training record, or None for an external model."""


class Cost(FrozenModel):
    """Wall-clock `seconds` and model passes. Passes are counted per image, so a batch of 64 adds 64."""

    seconds: float = 0.0
    forward_passes: int = 0
    backward_passes: int = 0

    @classmethod
    def from_parts(cls, costs: Iterable["Cost"]) -> Self:
        parts = list(costs)
        return cls(**{field: sum(getattr(part, field) for part in parts) for field in Cost.model_fields})


class Epoch(FrozenModel):
    cost: Cost
    """The cost of the epoch's training steps, excluding validation and checkpointing."""
    loss: float
    """The training loss, averaged over the epoch's steps."""
    clean: float | None = None
    """The clean accuracy on the validation split, in [0, 1], or None without a validation split."""
    robust: float | None = None
    """The robust accuracy on the validation split, in [0, 1], or None without a validation split or a threat."""
    metrics: dict[str, float] = {}
    """The values of `Objective.metrics`, averaged over the epoch's steps."""
    snapshot: dict[str, list[float]] = {}
    """The result of `Objective.snapshot` at the end of the epoch."""


class Training(VersionedFile):
    """The record of training `model` on `data` with `defense` and `seed`.

    `recipe` contains the resolved `recipe.*` settings, and `history` has one entry per epoch.
    """

    kind: Literal["training"] = "training"
    model: ModelInfo
    defense: PluginInfo
    recipe: dict[str, Any]
    threat: Threat | None
    """The threat used in training, or None if the defense uses none."""
    seed: int
    data: DataInfo
    history: list[Epoch]
    kept_epoch: int
    """The 1-based number of the epoch whose weights were saved."""
    flags: list[str]
    """Warnings about the training, such as catastrophic overfitting."""
    machine: Machine
    created: str

    @model_validator(mode="before")
    @classmethod
    def _set_format(cls, fields: Any) -> Any:
        has_new_norm = isinstance(fields, dict) and getattr(fields.get("threat"), "is_sparse", False)
        return {"format": NEWEST_FORMAT, **fields} if has_new_norm else fields

    @property
    def id(self) -> str:
        return self.model.training or ""

    @property
    def cost(self) -> Cost:
        return Cost.from_parts(epoch.cost for epoch in self.history)

    @property
    def seconds_per_epoch(self) -> float:
        return self.cost.seconds / len(self.history)


class Outcome(FrozenModel):
    """The per-image results of one attack, and the `cost` of generating and scoring its examples."""

    indices: list[int] | None = None
    """Each image's index in the test set, or None if the indices are `range(len(withstood))`."""
    withstood: list[int]
    """For each image, the number of `Evaluation.radii` at which it is robust.

    With a single radius, 1 means robust and 0 means misclassified. In general, a count k below `len(radii)` means that
    `radii[k]` is the smallest radius at which the image was misclassified.
    """
    expected_correct: float | None = None
    """For a stochastic model, the number of correct images averaged over repeated forward passes; otherwise None."""
    rescued: int = 0
    """The number of images that are misclassified when clean but correct when attacked. They do not count as robust."""
    spill: float = 0.0
    """The largest perturbation norm before projection if any candidate violated the threat's constraints, else 0."""
    progress: list[int] = []
    """The number of images that were still correct before each attack step. Empty if the attack does not report it."""
    labels: list[int] | None = None
    """Each image's true class. Only the clean evaluation stores it."""
    samples: list[str] = []
    """Base64 PNG files, each with a clean image, its magnified perturbation and its adversarial image in a row."""
    sample_classes: list[tuple[int, int]] | None = _make_omitted_field()
    """The true class of each of `samples`, and the class that its adversarial image is predicted as."""
    notes: list[str] = []
    """Informational messages that are shown with the accuracy."""
    doubts: list[str] = []
    """Reliability warnings. Any entry marks the accuracy as unreliable."""
    distances: list[float | None] | None = _make_omitted_field()
    """For a minimum-norm attack, each verified perturbation's norm: 0 for a clean error, and None for a failure."""
    certified_radii: list[float] | None = _make_omitted_field()
    """For a certificate, each image's radius, which is 0 for an abstention or a wrong class."""
    target_hits: list[int | None] | None = _make_omitted_field()
    """For a targeted attack, 1 if an image was classified as its target, or None if the target is its label."""
    cost: Cost

    @property
    def success_rate(self) -> float | None:
        hits = [hit for hit in self.target_hits or () if hit is not None]
        return sum(hits) / len(hits) if hits else None

    @property
    def image_indices(self) -> Sequence[int]:
        return range(len(self.withstood)) if self.indices is None else self.indices

    @model_validator(mode="after")
    def _validate_image_counts(self) -> Self:
        optional_lists = filter(None, [self.labels, self.distances, self.certified_radii, self.target_hits])
        lengths = {len(self.withstood), len(set(self.image_indices)), *map(len, optional_lists)}
        if len(lengths) > 1 or min(self.withstood, default=-1) < 0:
            raise ValueError(
                "withstood must be non-empty and non-negative, with one entry per distinct index and label"
            )
        return self


class Shard(AttackFile):
    """The cached outcome of one attack on one range of images. An evaluation merges its shards."""

    outcome: Outcome
    machine: Machine
    created: str


class Evaluation(AttackFile):
    """The record of evaluating `model` on `data` under `attack` and `threat`.

    `label` is the attack's name in tables, such as `pgd-20`, and `role` is its kind, a key of `ROLE_TRAITS`. `seed`
    seeds the attack's random draws. `command` is the command of the run that wrote the record.
    """

    kind: Literal["evaluation"] = "evaluation"
    model: ModelInfo
    source: ModelInfo | None = None
    """For a transfer attack, the model on which the examples were generated; otherwise None."""
    attack: PluginInfo
    label: str
    role: Role
    threat: Threat
    radii: list[Radius]
    """The evaluated radii in ascending order. Only a sweep has more than one."""
    seed: int
    data: DataInfo
    outcome: Outcome
    class_names: list[str] | None = _make_omitted_field()
    """The name of each class index, from the data set or else from the model. Only the clean evaluation stores them."""
    published: dict[str, str] | None = _make_omitted_field()
    """The figures in the model's `model_info` file from RobustBench. Only the clean evaluation stores them."""
    machine: Machine
    command: str
    created: str

    @model_validator(mode="after")
    def _validate_outcome_bounds(self) -> Self:
        if max(self.outcome.withstood) > len(self.radii) or self.n > self.data.n:
            raise ValueError(
                f"outcome.withstood must have at most data.n={self.data.n} entries, "
                f"each at most len(radii)={len(self.radii)}"
            )
        return self

    @property
    def id(self) -> str:
        """A digest of what was evaluated, without the outcome, so that a newer record replaces an older one."""
        source = None if self.source is None else (self.source.name, self.source.fingerprint)
        return compute_digest(self.model, source, self.label, self.threat, self.seed, self.data, self.n)[:20]

    @property
    def role_traits(self) -> RoleTraits:
        return ROLE_TRAITS[self.role]

    @property
    def n(self) -> int:
        return len(self.outcome.withstood)

    def survivors(self, radius: Fraction | None = None) -> list[int]:
        """Return the test-set indices of the images that are robust at `radius`, which defaults to `threat.eps`."""
        radius_index = self._get_radius_index(radius)
        return [
            index
            for index, radius_count in zip(self.outcome.image_indices, self.outcome.withstood, strict=True)
            if radius_count > radius_index
        ]

    def accuracy(self, radius: Fraction | None = None) -> float:
        """Return the fraction of images that are robust at `radius`, or its expectation for a stochastic model."""
        if self.outcome.expected_correct is not None:
            return self.outcome.expected_correct / self.n
        misclassified_count = sum(map(self.outcome.withstood.count, range(self._get_radius_index(radius) + 1)))
        return (self.n - misclassified_count) / self.n

    def _get_radius_index(self, radius: Fraction | None) -> int:
        return self.radii.index(self.threat.eps if radius is None else radius)


Record = Training | Evaluation


def get_file_name(record: Record) -> str:
    name_parts = record.model.name, "training" if isinstance(record, Training) else record.label
    return f"{'-'.join(map(slugify, name_parts))}-{compute_digest(record.id, record.model.name)[:12]}.json"


def load_record(path: Path) -> Record:
    fields = read_fields(path)
    return (Training if fields.get("kind") == "training" else Evaluation).from_fields(fields, path)


def load_records(directory: Path) -> list[Record]:
    """Load the records directly in `directory`, skipping its subdirectories and the user's other JSON files."""
    return [load_record(path) for path in sorted(directory.glob("[!.]*.json")) if is_record_file(path)]


def is_record_file(path: Path) -> bool:
    """Recognize a record by its generated name, even if it is corrupt, or by its fields, even if it was renamed."""
    if re.fullmatch(r"[a-z0-9-]+-[0-9a-f]{12}\.json", path.name):
        return True
    if not path.is_file():
        return False
    content = path.read_bytes()
    return b'"format"' in content and re.search(rb'"kind":\s*"(training|evaluation)"', content) is not None
