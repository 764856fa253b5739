"""The description of an experiment, as study files and baselines store it."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from epsbench.core.corruptions import MEAN_LABEL
from epsbench.core.manifests import get_attack_manifest
from epsbench.core.recipe import PRETRAINED
from epsbench.core.settings import CommaList, Count, Settings
from epsbench.core.threats import Norm, Radius
from epsbench.data.catalog import BUILTIN_DATASETS, HUB_PREFIX
from epsbench.models.loading.spec import ModelSpec

type PathMap = Callable[[Path], Path]

OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | dict | Path) else value)
_NameOrTable = BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)


class DefenseSpec(Settings):
    name: str
    label: str | None = None
    settings: dict[str, Any] = {}
    recipe: dict[str, Any] = {}
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Every combination of these values is trained. A key is a setting of the defense, or `recipe.KEY`."""


class AttackSpec(Settings):
    name: str
    n: Count | None = None
    settings: dict[str, Any] = {}


class ThreatSpec(Settings):
    norm: Norm = "linf"
    eps: Radius | None = None
    """None selects the data set's default for `norm`."""


def _parse_threat_text(value: Any) -> Any:
    """Convert NORM or NORM:EPS to the fields of a `ThreatSpec`."""
    if not isinstance(value, str):
        return value
    norm, _, eps = map(str.strip, value.partition(":"))
    return {"norm": norm, "eps": eps or None}


_TextOrTable = BeforeValidator(_parse_threat_text)


class Study(Settings):
    title: str = "Robustness report"
    dataset: str = "digits"
    data_dir: Path | None = None
    image_size: Count | None = None
    model_dir: Path = Path("models")
    model_info: Path | None = None
    plugins: Annotated[list[Path], OneOrMany] = []
    n: Count | None = None
    seeds: Annotated[list[int], CommaList, Field(min_length=1)] = [0]
    recipe: dict[str, Any] = {}
    threats: Annotated[list[Annotated[ThreatSpec, _TextOrTable]], OneOrMany, Field(min_length=1)] = [ThreatSpec()]
    train_threat: Annotated[ThreatSpec, _TextOrTable] | None = None
    """The threat of every training. By default, each defense is trained once for each of `threats`."""
    defenses: Annotated[list[Annotated[DefenseSpec, _NameOrTable]], OneOrMany] = []
    models: Annotated[list[ModelSpec], OneOrMany] = []
    attacks: Annotated[list[Annotated[AttackSpec, _NameOrTable]], OneOrMany] = [
        AttackSpec(name=get_attack_manifest().default_attack)
    ]
    set: dict[str, Any] = {}
    """Maps `NAME.SETTING` to a value, as `--set` does. These values override all others."""

    def map_paths(self, map_path: PathMap) -> Self:
        """Return a copy with `map_path` applied to every path. A stored study's paths are relative to its file."""
        updates: dict[str, Any] = {
            "plugins": [map_path(path) for path in self.plugins],
            "models": [_map_model_paths(model, map_path) for model in self.models],
            "attacks": [
                attack.model_copy(update={"settings": _map_file_settings(attack.settings, map_path, f"{attack.name}.")})
                for attack in self.attacks
            ],
            "set": map_recipe_paths(_map_file_settings(self.set, map_path), map_path, "recipe."),
            "recipe": map_recipe_paths(self.recipe, map_path),
            "defenses": [_map_defense_paths(defense, map_path) for defense in self.defenses],
        }
        if self.dataset not in BUILTIN_DATASETS and not self.dataset.startswith(HUB_PREFIX):
            updates["dataset"] = map_path(Path(self.dataset)).as_posix()
        updates |= {key: map_path(path) for key in ("data_dir", "model_info") if (path := getattr(self, key))}
        if "model_dir" in self.model_fields_set:
            updates["model_dir"] = map_path(self.model_dir)
        return self.model_copy(update=updates)


def map_recipe_paths(settings: dict[str, Any], map_path: PathMap, prefix: str = "") -> dict[str, Any]:
    """Apply `map_path` to the files that the recipe's `settings` name, whose keys start with `prefix`."""

    def map_value(key: str, value: Any) -> Any:
        if isinstance(value, list):  # A grid has several values.
            return [map_value(key, item) for item in value]
        if not isinstance(value, str | Path) or value == PRETRAINED:
            return value
        if key == f"{prefix}arch":
            return _map_source_path(str(value), map_path)
        is_file = key.replace("-", "_") in (f"{prefix}initial_weights", f"{prefix}extra_data")
        return map_path(Path(value)).as_posix() if is_file else value

    return {key: map_value(key, value) for key, value in settings.items()}


def _map_defense_paths(defense: DefenseSpec, map_path: PathMap) -> DefenseSpec:
    recipe, grid = map_recipe_paths(defense.recipe, map_path), map_recipe_paths(defense.grid, map_path, "recipe.")
    return defense.model_copy(update={"recipe": recipe, "grid": grid})


def _map_model_paths(model: ModelSpec, map_path: PathMap) -> ModelSpec:
    sources = {key: getattr(model, key) for key in ("source", "arch", "surrogate")}
    updates = {key: _map_source_path(value, map_path) for key, value in sources.items() if value}
    return model.model_copy(update=updates | {"weights": map_path(model.weights) if model.weights else None})


def _map_source_path(source: str, map_path: PathMap) -> str:
    """Apply `map_path` to the file of FILE.py:factory or FILE.pt2, and return any other `source` unchanged."""
    location, _, factory_name = source.rpartition(":")
    if location.endswith(".py"):
        return f"{map_path(Path(location)).as_posix()}:{factory_name}"
    return map_path(Path(source)).as_posix() if source.endswith(".pt2") else source


def _map_file_settings(settings: dict[str, Any], map_path: PathMap, scope: str = "") -> dict[str, Any]:
    """Apply `map_path` to the `settings` that are named `file`, and to the directory of the corruptions."""

    def is_path(key: str) -> bool:
        return f".{scope}{key}".endswith((".file", f".{MEAN_LABEL}.directory"))

    return {key: map_path(Path(value)).as_posix() if is_path(key) else value for key, value in settings.items()}
