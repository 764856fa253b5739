"""The two kinds of job. Each carries all of its parameters, and can be pickled for another process."""

from dataclasses import dataclass

from epsbench.config.external_models import ExternalModel
from epsbench.config.run_config import ImageRange
from epsbench.config.training_inputs import RecipeInputs
from epsbench.core.plugin import PluginSpec
from epsbench.core.recipe import Recipe
from epsbench.core.records import ModelInfo
from epsbench.core.threats import Threat


@dataclass(frozen=True, kw_only=True)
class _Job:
    key: str
    """The cache key, which also names the job's lock and log."""
    title: str
    pass_count: int
    """An upper estimate of the job's forward passes."""
    threat: Threat
    seed: int

    @property
    def world_size(self) -> int:
        """The number of processes that run the job together."""
        return 1


@dataclass(frozen=True, kw_only=True)
class TrainingJob(_Job):
    model_name: str
    family_key: str
    defense: PluginSpec
    recipe: Recipe
    inputs: RecipeInputs

    @property
    def world_size(self) -> int:
        return self.recipe.world_size

    @property
    def arch(self) -> str:
        return self.inputs.stored_settings["arch"]


@dataclass(frozen=True)
class TrainedModel:
    """The weights that `job` has stored in the workspace."""

    job: TrainingJob
    info: ModelInfo


type AvailableModel = TrainedModel | ExternalModel


@dataclass(frozen=True, kw_only=True)
class AttackJob(_Job):
    """Generates examples for `image_range` on `source`, and scores them on each of `targets`."""

    attack: PluginSpec
    image_limit: int | None
    image_range: ImageRange
    source: AvailableModel
    targets: dict[str, AvailableModel]
    """Each target by the key of the shard that it produces."""
    saves_examples: bool


type Job = TrainingJob | AttackJob
