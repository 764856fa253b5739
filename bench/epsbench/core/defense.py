"""The plugin interface for defenses: typed settings, and a stateful objective that the training loop calls."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from epsbench.core.attack import Differentiable
from epsbench.core.batch import Batch
from epsbench.core.plugin import Plugin
from epsbench.core.settings import NonNegative, Number
from epsbench.core.threats import Threat


class Classifier(Protocol):
    """A call returns float32 logits."""

    def __call__(self, images: Tensor) -> Tensor: ...

    def run_with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the input of the last linear layer, from one forward pass."""


class FrozenNetwork(Classifier, Differentiable, Protocol):
    """The model being trained, as an inner search calls it."""


class Network(Classifier, Protocol):
    """The model being trained. A call runs it in train mode."""

    def frozen(self, batch_statistics: bool = False) -> FrozenNetwork:
        """Return the model with its current weights, for an inner search.

        BatchNorm runs in eval mode, or normalizes by the batch if `batch_statistics` is true. The running statistics
        are not updated in either case.
        """


@dataclass(frozen=True)
class Setup:
    """The properties of a training run that an objective receives on construction.

    `examples`, `classes` and `epochs` are counts, and `examples` excludes validation images. `shape` is an image's
    (channels, height, width). Under `recipe.eps_warmup` the radius of `threat` grows, so read it at each step.
    """

    threat: Threat
    examples: int
    shape: tuple[int, int, int]
    classes: int
    batch_size: int
    epochs: int
    label_smoothing: float = 0.0
    gce_exponent: Tensor | None = None
    """The current q of `Defense.gce`, which the training step updates in place."""


class Objective(nn.Module):
    """The hooks and the state of a defense during one training run. The base class is natural training.

    Each batch passes through `transform_batch`. Each step on it then runs `perturb`, `losses`, a backward pass on the
    mean loss, the optimizer step and `update`.

    Keep state in buffers and change it in place: buffers move to the device and are saved in checkpoints.
    An `nn.Parameter` is optimized with the model, at its learning rate and without weight decay.
    """

    repeats: int = 1
    """The number of optimizer steps on each batch."""
    graph_safe: bool = False
    """True if no step reads a tensor's value in Python. On CUDA the step is then replayed as one graph."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.threat = setup.threat

    def start_epoch(self, epoch: int) -> None:
        """Prepare for the epoch with index `epoch`, which counts from 0."""

    def transform_batch(self, batch: Batch) -> Batch:
        """Return the clean batch to train on, given the `batch` that the recipe has augmented."""
        return batch

    def perturb(self, net: Network, batch: Batch) -> Tensor:
        """Return the training inputs. If they are a leaf that requires grad, `update` can read `inputs.grad`."""
        return batch.images

    def losses(self, net: Classifier, batch: Batch, inputs: Tensor) -> Tensor:
        """Return one loss per example. A step may call this more than once, so it must not change any state."""
        return self.cross_entropy(net(inputs), batch.labels)

    def step_scale(self) -> Tensor | float:
        """Return the factor that multiplies this step's learning rate."""
        return 1.0

    def update(self, batch: Batch, inputs: Tensor, losses: Tensor) -> None:
        """Update the objective's state after the optimizer step. Autograd is disabled."""

    def metrics(self) -> dict[str, Tensor]:
        """Return scalars that are averaged over each epoch's steps and plotted in the report."""
        return {}

    def snapshot(self) -> dict[str, list[float]]:
        """Return other values to store in the training record at the end of an epoch."""
        return {}

    def ascent(self, model: FrozenNetwork, batch: Batch) -> Callable[[Tensor], Tensor]:
        """Return the function that maps inputs to the gradient that an inner search ascends, here that of `losses`."""

        def compute_gradient(inputs: Tensor) -> Tensor:
            leaf = inputs.detach().requires_grad_()
            return torch.autograd.grad(self.losses(model, batch, leaf).sum(), leaf)[0]

        return compute_gradient

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the per-example cross-entropy, with the defense's `label_smoothing` and `gce`."""
        smoothing, exponent = self.setup.label_smoothing, self.setup.gce_exponent
        if exponent is None:
            return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        log_probabilities = logits.log_softmax(dim=1)
        class_losses = -(exponent * log_probabilities).expm1() / exponent
        losses = (
            (class_losses * labels).sum(dim=1) if labels.ndim > 1 else class_losses.gather(1, labels[:, None])[:, 0]
        )
        return losses.lerp(-log_probabilities.mean(dim=1), smoothing)


class Defense(Plugin):
    """A training method. Its fields are its settings, and `objective` creates its state for one run."""

    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """Maps a data set's name to the settings whose defaults differ on that data set."""
    uses_threat: ClassVar[bool] = True
    """False if training ignores the threat. One training is then shared by all threats, and its last epoch is kept."""
    stays_in_ball: ClassVar[bool] = True
    """True if all training inputs lie inside the threat's ball. The conformance suite checks it."""

    label_smoothing: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """Fraction of each label's probability mass that is spread over all classes."""
    gce: NonNegative = 0.0
    """Final q of the generalized cross-entropy (1 − p^q) / q, which grows linearly from 0. 0 disables it."""
    weight_averaging: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """Per-step decay of an exponential moving average of the weights, saved as the model. 0 disables it."""
    weight_averaging_start: NonNegative = 0.0
    """Number of epochs before the moving average starts."""
    awp: NonNegative = 0.0
    """Adversarial weight perturbation, as a fraction of each layer's norm (typically 0.005). 0 disables it."""
    awp_start: NonNegative = 0.0
    """Number of epochs before adversarial weight perturbation starts."""

    @abstractmethod
    def objective(self, setup: Setup) -> Objective:
        """Return a new objective for one training run."""

    def passes(self) -> int:
        """Return the approximate forward passes per example and epoch, for `--dry-run` and time estimates."""
        return 1

    def wrap(self, model: nn.Module) -> nn.Module:
        """Return `model` as it is deployed. The wrapper may be stochastic or non-differentiable."""
        return model

    def surrogate(self, model: nn.Module) -> nn.Module | None:
        """Return a differentiable approximation of `wrap(model)` that supplies attacks' gradients, or None."""
        return None
