"""What the built-in plugin packages declare about their plugins, so that the harness names none of them.

Each package exports a manifest through the entry-point group `epsbench.manifests`. Manifests identify plugins by
name and import no torch, because reports are built from records alone.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoints, entry_points

from epsbench.core.plugin import PluginSpec


@dataclass(frozen=True, kw_only=True)
class AttackManifest:
    default_attack: str
    """The attack of a run that names none."""
    all_attacks: tuple[str, ...]
    """The attacks that `--attack all` expands to. Each runs under the threats that it supports."""
    added_default_attacks: tuple[str, ...]
    """The attacks that a run that names none adds, under the threats that they support."""
    name_parameters: Mapping[str, str]
    """For each attack that accepts the name NAME-K: the integer setting that K sets."""
    selection_attack: PluginSpec
    """The attack whose validation accuracy selects the epoch to keep."""
    single_step_attacks: frozenset[str]
    """The attacks that always take one gradient step."""
    worst_case_attacks: frozenset[str]
    """The attacks that estimate the worst case, so that no other attack is expected to be stronger."""
    compared_attacks: tuple[tuple[str, str], ...]
    """Pairs of an attack's label and the label of its reference, which reports compare image by image."""
    robustbench_attack: str
    """The label of the attack that RobustBench's protocol prescribes."""
    sample_attacks: tuple[str, ...]
    """The labels of the attacks whose sample images reports show first, in order of preference."""


@dataclass(frozen=True, kw_only=True)
class SnapshotHistogram:
    """Describes a histogram of perturbation norms in `Objective.snapshot`, with equal bins that start at 0."""

    title: str
    x_label: str
    counts_key: str
    upper_bound_key: str


@dataclass(frozen=True, kw_only=True)
class SnapshotImage:
    """Describes an image of signed values in `Objective.snapshot`, stored in row-major order."""

    title: str
    """A format string, in which `{model}` is the model's name."""
    values_key: str
    width_key: str


@dataclass(frozen=True, kw_only=True)
class DefenseManifest:
    natural_defense: str
    """The defense that trains on clean images: the default transfer source, and the unit of training time."""
    snapshot_scalars: tuple[str, ...]
    """The keys of `Objective.snapshot` that hold one value, which reports plot by epoch."""
    snapshot_histograms: tuple[SnapshotHistogram, ...]
    snapshot_images: tuple[SnapshotImage, ...]


@cache
def list_entry_points(group: str) -> EntryPoints:
    """Return the installed entry points of `group`."""
    return _scan_entry_points().select(group=group)


@cache
def get_attack_manifest() -> AttackManifest:
    return list_entry_points("epsbench.manifests")["attacks"].load()


@cache
def get_defense_manifest() -> DefenseManifest:
    return list_entry_points("epsbench.manifests")["defenses"].load()


@cache
def _scan_entry_points() -> EntryPoints:
    """Read the metadata of every installed distribution once, for all groups."""
    return entry_points()
