"""Checks that a defense and its recipe can train on a run's data, and hashes the files that the recipe names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from epsbench.config.inputs import RunData
from epsbench.core.defense import Defense, Setup
from epsbench.core.errors import InputError
from epsbench.core.files import compute_file_digest
from epsbench.core.recipe import PRETRAINED, Recipe
from epsbench.core.seeding import fork_seeded_rng
from epsbench.core.threats import Threat
from epsbench.data.extra_pool import ExtraPool
from epsbench.models.architectures.preprocessing import Shape
from epsbench.models.loading.stored_architecture import read_stored_architecture
from epsbench.models.loading.timm_zoo import get_timm_config
from epsbench.models.loading.trained import get_portable_architecture
from epsbench.training.augmentation import check_augmentation
from epsbench.training.initial_model import compute_initial_model_digest

_PROBE_EXAMPLE_COUNTS = 17, 19
"""A tensor whose size follows both counts has one row per training image."""
_FILE_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class RecipeInputs:
    stored_settings: dict[str, Any]
    """The recipe as records and cache keys hold it: a file is NAME@DIGEST, and no value has a directory."""
    model_digest: str
    """The digest of a custom architecture and of initial weights, or "" if the recipe has neither."""


def complete_image_size(recipe: Recipe, shape: Shape) -> Recipe:
    """Return `recipe` with the `image_size` that its initial weights or its timm model need, unless it has one."""
    size = recipe.image_size
    if not size and recipe.initial_weights not in (None, PRETRAINED):
        path = Path(str(recipe.initial_weights)).expanduser()
        stored = read_stored_architecture(path) if path.is_file() else None
        size = stored.image_size if stored else None
    if not size and recipe.arch.startswith("timm:"):
        config = get_timm_config(recipe.arch.removeprefix("timm:"))
        if config.get("fixed_input_size") and shape[1:] != tuple(config["input_size"][1:]):
            size = config["input_size"][-1]
    return recipe.model_copy(update={"image_size": size})


def inspect_recipe_inputs(recipe: Recipe, data: RunData) -> RecipeInputs:
    """Open everything that `recipe` names. Raise InputError if any of it does not fit `data`."""
    shape, class_count = data.dataset.train.images.shape, data.dataset.class_count
    check_augmentation(recipe, shape)
    model_digest = compute_initial_model_digest(recipe, shape, class_count)
    settings = recipe.model_dump(mode="json") | {"arch": get_portable_architecture(recipe.arch)}
    if recipe.initial_weights not in (None, PRETRAINED):
        path = Path(str(recipe.initial_weights)).expanduser()
        settings["initial_weights"] = f"{path.name}@{compute_file_digest(path)[:_FILE_DIGEST_LENGTH]}"
    if recipe.extra_data:
        pool = ExtraPool(Path(recipe.extra_data), shape)
        pool.check_against_data(class_count, data.dataset.test)
        settings["extra_data"] = f"{pool.path.name}@{pool.compute_digest()[:_FILE_DIGEST_LENGTH]}"
    return RecipeInputs(settings, model_digest)


def check_defense_with_recipe(defense: Defense, recipe: Recipe, threat: Threat, data: RunData) -> None:
    """Raise InputError for a combination that cannot work, or in which a setting would have no effect."""
    for setting in ("awp", "weight_averaging"):
        if start := getattr(defense, f"{setting}_start"):
            if not getattr(defense, setting):
                raise InputError(f"{defense.name}.{setting}_start={start:g} has no effect while {setting}=0")
            if start >= recipe.epochs:
                raise InputError(f"{defense.name}.{setting}_start={start:g} must be less than epochs={recipe.epochs}")
    if (recipe.mixes_images or recipe.extra_data) and _has_per_image_state(defense, recipe, threat, data):
        setting = "recipe.extra_data" if recipe.extra_data else f"recipe.augmentation={','.join(recipe.augmentation)}"
        raise InputError(
            f"{defense.name} stores a perturbation or other state for each training image, so it cannot train with "
            f"{setting}, whose batches hold other images"
        )


def _has_per_image_state(defense: Defense, recipe: Recipe, threat: Threat, data: RunData) -> bool:
    shape, class_count = data.dataset.train.images.shape, data.dataset.class_count

    def has_dimension(example_count: int) -> bool:
        setup = Setup(threat, example_count, shape, class_count, 2, recipe.epochs, defense.label_smoothing)
        with fork_seeded_rng("inspect"):
            objective = defense.objective(setup)
        attributes = [value for module in objective.modules() for value in vars(module).values()]
        tensors = [*objective.buffers(), *objective.parameters(), *attributes]
        return any(isinstance(tensor, Tensor) and example_count in tensor.shape for tensor in tensors)

    return all(map(has_dimension, _PROBE_EXAMPLE_COUNTS))
