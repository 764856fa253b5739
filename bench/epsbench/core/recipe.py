"""The training hyperparameters that are independent of the defense."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from epsbench.core.settings import CommaList, Count, NonNegative, Number, Positive, Settings, UnitInterval

OptimizerName = Literal["sgd", "adamw", "muon"]
OPTIMIZER_NAMES: tuple[str, ...] = get_args(OptimizerName)
AugmentationName = Literal["idbh", "idbh-strong", "cutout", "cutmix", "mixup"]
AUGMENTATION_NAMES: tuple[str, ...] = get_args(AugmentationName)
PRETRAINED = "pretrained"
"""The value of `initial_weights` that selects the weights that timm publishes."""

_OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {"lr": 0.001, "weight_decay": 0.05},
    "muon": {"lr": 0.02, "momentum": 0.85, "nesterov": True},
}
_FINE_TUNING_RATE_DIVISOR = 10
_ONE_CYCLE_WARMUP = 0.25

_StringOrPath = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]


class Recipe(Settings):
    arch: str = "resnet18"
    """A built-in architecture, timm:NAME, file.py:factory or package.module:factory."""
    initial_weights: _StringOrPath | None = None
    """A checkpoint to fine-tune, or `pretrained` for timm's weights. It divides the default rates by 10."""
    weights_key: str | None = None
    """The state dict to load from an initial_weights file that holds several."""
    image_size: Annotated[Count, Field(le=2048)] | None = None
    """Side length to which the model resizes its inputs. --image-size sets it, except for image folders."""
    epochs: Annotated[Count, Field(le=100_000)] = 30
    """Number of passes over the training set."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    """Number of images in each batch."""
    optimizer: OptimizerName = "sgd"
    """adamw and muon change the defaults of lr and other settings. muon trains filters, and SGD the rest."""
    lr: Positive = 0.2
    """Peak learning rate, for the mean loss of a batch."""
    muon_lr: Positive = 0.04
    """Peak learning rate of the convolution filters and hidden matrices under muon."""
    schedule: Literal["one-cycle", "cosine", "step"] = "one-cycle"
    """After the warm-up, one-cycle falls linearly to 0, and step divides by 10 at each milestone."""
    lr_warmup: Annotated[Number, Field(ge=0, lt=1)] | None = None
    """Fraction of the steps over which the rate rises from 0. The default is 0.25 for one-cycle, and otherwise 0."""
    eps_warmup: NonNegative = 0.0
    """Number of epochs over which the training radius grows linearly to eps."""
    milestones: Annotated[tuple[UnitInterval, ...], CommaList] = (0.5, 0.75)
    """Milestones of the step schedule, as fractions of the total step count."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Momentum of SGD and Muon, and β₁ of AdamW."""
    nesterov: bool = False
    """Use Nesterov momentum in SGD."""
    weight_decay: NonNegative = 5e-4
    """Weight decay. In a new built-in network, Muon fixes the norm of each convolution's filters instead."""
    decay_norms: bool = True
    """Apply weight decay to normalization layers and biases too."""
    clip_grad: NonNegative = 0.0
    """Maximum global norm of the gradient. 0 disables clipping."""
    crop: Annotated[int, Field(ge=0)] = 4
    """Padding on each side before the random crop, in pixels."""
    padding: Literal["zeros", "reflect"] = "zeros"
    """Padding mode of the random crop."""
    flip: bool = True
    """Flip each image horizontally with probability 0.5."""
    augmentation: Annotated[tuple[AugmentationName, ...], CommaList, BeforeValidator(lambda names: names or ())] = ()
    """Any of idbh, idbh-strong, cutout, cutmix and mixup. The IDBH policies replace the random crop."""
    extra_data: _StringOrPath | None = None
    """An .npz of added or synthetic images and labels, which is memory-mapped."""
    extra_fraction: Annotated[Number, Field(gt=0, le=1)] = 0.7
    """Fraction of each batch that is drawn from extra_data."""
    standardize: bool = True
    """Normalize by the training set's statistics, in the model. Off by default with a factory or initial_weights."""
    mean: Annotated[tuple[Number, ...], CommaList] | None = None
    """Mean of a fixed input normalization, which replaces standardize."""
    std: Annotated[tuple[Positive, ...], CommaList] | None = None
    """Standard deviation of that normalization."""
    train_images: Annotated[int, Field(ge=2)] | None = None
    """Maximum number of training images to use, validation images included."""
    validation: Annotated[int, Field(ge=0)] = 500
    """Number of training images held out for robust validation, capped at a tenth. 0 disables validation."""
    select: Literal["best", "last"] = "best"
    """Keep the epoch with the best robust validation accuracy, or the last."""
    world_size: Annotated[Count, Field(le=4096)] = 1
    """Number of processes that share each batch. --world-size sets it."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("mean and std must be given together")
        if self.mean and self.std and (max_value := max(*self.mean, *self.std)) > 2:
            raise ValueError(f"mean and std are in the units of images in [0, 1]; divide {max_value:g} by 255")
        if self.initial_weights == PRETRAINED and not self.arch.startswith("timm:"):
            raise ValueError(f"initial_weights={PRETRAINED} needs arch=timm:NAME, not {self.arch}")
        if self.weights_key and self.initial_weights in (None, PRETRAINED):
            raise ValueError(f"weights_key={self.weights_key} needs a file as initial_weights")
        if self.eps_warmup > self.epochs:
            raise ValueError(f"eps_warmup={self.eps_warmup:g} exceeds epochs={self.epochs}, so eps is never reached")
        if {"idbh", "idbh-strong"} <= set(self.augmentation):
            raise ValueError("augmentation has both idbh and idbh-strong; choose one")
        if self.extra_data and not self.count_extra_images(self.batch_size):
            raise ValueError(f"extra_fraction={self.extra_fraction:g} of batch_size={self.batch_size} is no image")
        if self.world_size > 1 and self.batch_size < 2 * self.world_size:
            raise ValueError(
                f"batch_size={self.batch_size} is shared by world_size={self.world_size} processes, "
                "and each needs at least 2 images"
            )
        return self

    @property
    def mixes_images(self) -> bool:
        return not {"cutmix", "mixup"}.isdisjoint(self.augmentation)

    def count_extra_images(self, batch_size: int) -> int:
        return round(self.extra_fraction * batch_size) if self.extra_data else 0

    def apply_settings(self, values: dict[str, Any]) -> "Recipe":
        """Return this recipe with `values`, over the defaults that their optimizer and initial weights imply."""
        defaults = self.model_dump() | _OPTIMIZER_DEFAULTS.get(str(values.get("optimizer")), {})
        source, _, name = str(values.get("arch", "")).partition(":")
        # A timm name with a tag, such as resnet18.a1_in1k, or with a location, identifies a set of weights.
        if source == "timm" and ("." in name or ":" in name):
            defaults["initial_weights"] = PRETRAINED
        is_fine_tuning = bool((defaults | values)["initial_weights"])
        if is_fine_tuning:
            defaults |= {key: defaults[key] / _FINE_TUNING_RATE_DIVISOR for key in ("lr", "muon_lr")}
        # A factory may normalize its inputs or load weights by itself.
        if is_fine_tuning or values.get("mean") or (name and source != "timm"):
            defaults["standardize"] = False
        return Recipe.parse(defaults | values, "recipe")

    def get_learning_rate(self, step_index: int, step_count: int) -> float:
        """Return the learning rate for step `step_index`, which counts from 0, of `step_count` steps."""
        progress, warmup = (step_index + 0.5) / step_count, self.lr_warmup
        if warmup is None:
            warmup = _ONE_CYCLE_WARMUP if self.schedule == "one-cycle" else 0
        if progress < warmup:
            return self.lr * (progress / warmup)
        if self.schedule == "one-cycle":
            return self.lr * ((1 - progress) / (1 - warmup))
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2
        return self.lr * 0.1 ** sum(progress >= milestone for milestone in self.milestones)
