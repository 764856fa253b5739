"""The attack interface and common losses. Attacks propose candidates, which the evaluator validates and scores."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from epsbench.core.batch import Batch
from epsbench.core.plugin import Plugin, format_label
from epsbench.core.roles import ROLE_TRAITS, Role, RoleTraits
from epsbench.core.settings import Count
from epsbench.core.threats import ALL_NORMS, Threat

type Loss = Callable[..., Tensor]
"""`loss(logits, *arguments)` returns one value per image. Each argument has one row per image."""


class Differentiable(Protocol):
    """The minimal model interface for a gradient-based search."""

    def __call__(self, images: Tensor) -> Tensor: ...

    def gradient(self, images: Tensor, loss: Loss, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and, for each image, the gradient of its `loss` with respect to that image."""


class Target(Differentiable, Protocol):
    """A frozen model in eval mode that returns float32 logits, accepts any batch size and counts its passes."""

    @property
    def classes(self) -> int: ...

    @property
    def batch_size(self) -> int:
        """The number of images per forward pass that is most efficient on the device."""

    @property
    def is_stochastic(self) -> bool:
        """Whether the model's output varies between calls. If so, every call returns a mean over samples."""

    @property
    def exact(self) -> "Target":
        """The model at the original's precision on this device. It is `self` if the precision is not reduced."""

    @property
    def float32(self) -> "Target":
        """The model without float16 or bfloat16. It is `self` if neither is used."""

    @property
    def reference(self) -> "Target":
        """The unoptimized model in IEEE float32, whose logits the evaluator scores."""

    def gradients(self, images: Tensor, loss: Loss, labels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the gradient of `loss(logits, labels, target)` for each column of `targets`.

        The gradients share one forward pass, and are stacked in dimension 1.
        """

    def check_correct(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return a mask of the `images` that the reference model classifies correctly, as the evaluator does."""

    def with_eot(self, draws: int) -> "Target":
        """Return the model with logits and gradients averaged over repeated calls (expectation over transformation)."""

    def straight_through(self, skips_rounding: bool = False) -> "Target":
        """Return the model with straight-through gradients for rounding, detached tensors and NumPy conversions.

        The outputs are unchanged, unless `skips_rounding` also removes the rounding from the forward pass.
        """

    def bypass_preprocessing(self) -> "Target":
        """Return the model with an identity gradient for everything before its first convolution or linear layer."""

    def as_module(self) -> nn.Module:
        """Return `exact` as an `nn.Module`, for another library's attack."""


@dataclass(frozen=True)
class Proposal:
    """An attack's candidates, one per image, with its messages and statistics."""

    images: Tensor
    radius_indices: Tensor | None = None
    """For a sweep, the index into `Attack.get_radii` of the radius at which each candidate is validated."""
    notes: tuple[str, ...] = ()
    """Info messages that are shown with the accuracy."""
    doubts: tuple[str, ...] = ()
    """Reliability warnings, each of which marks the accuracy as unreliable."""
    robust_count_per_step: list[int] = field(default_factory=list)
    """The number of images that were still classified correctly before each iteration."""
    targets: Tensor | None = None
    """For the role `targeted`, each image's target class."""


class Attack(Plugin):
    role: ClassVar[Role] = "white-box"
    shard_size: ClassVar[int] = 1000
    """The maximum number of images per shard, the unit of saved work, on a CPU."""
    trusts_gradients: ClassVar[bool] = True
    """Whether the evaluator checks for gradient masking, and marks the result as unreliable if it is detected."""
    attacks_misclassified: ClassVar[bool] = False
    """Whether to attack images that are misclassified without perturbation, which reveals label leaking."""
    may_exceed_budget: ClassVar[bool] = False
    """Whether candidates outside the ball are expected. They are then projected and scored without a warning."""
    minimizes_norm: ClassVar[bool] = False
    """Whether candidates are misclassified at any distance. An image is then robust if that distance exceeds eps."""

    eot_draws: Count | None = None
    """Number of draws that each gradient of a stochastic model averages. The default is 8, or 16 in race."""

    @abstractmethod
    def propose(self, model: Target, batch: Batch, threat: Threat) -> Tensor | Proposal:
        """Return one candidate per image. Use torch's global random generator, which the harness seeds."""

    @property
    def label(self) -> str:
        """The attack's name in results, including every non-default setting."""
        return format_label(self.name, self.get_non_default_settings())

    @property
    def role_traits(self) -> RoleTraits:
        return ROLE_TRAITS[self.role]

    @property
    def is_single_step(self) -> bool:
        """Whether the attack takes one gradient step, which exempts it from comparisons with a single step."""
        return False

    def get_radii(self, threat: Threat) -> tuple[Fraction, ...]:
        """Return the radii at which accuracy is reported, in ascending order."""
        return (threat.eps,)

    def passes(self) -> int:
        """Return the estimated forward passes per robust image, for `--dry-run` and the remaining-time estimate."""
        return 1

    def check_images(self, batch: Batch, threat: Threat) -> None:
        """Raise InputError if the examples of a `replay` attack do not match `batch`. It runs before any job."""

    def get_input_digest(self) -> str:
        """Return a digest of the files that the attack reads, so that a changed file invalidates cached results."""
        return ""


class Clean(Attack):
    """No perturbation."""

    name = "clean"
    role: ClassVar[Role] = "clean"
    norms = ALL_NORMS
    shard_size = 2000
    trusts_gradients = False

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Tensor:
        return batch.images


def is_correct(logits: Tensor, labels: Tensor) -> Tensor:
    """Return a mask of the correct predictions. A prediction whose largest logit is NaN or infinite is incorrect."""
    return (logits.argmax(dim=1) == labels) & logits.amax(dim=1).isfinite()


def compute_class_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each class's logit minus the true-class logit, with −inf for the true class."""
    return (logits - logits.gather(1, labels[:, None])).scatter(1, labels[:, None], -torch.inf)


def margin_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the largest incorrect logit minus the true-class logit. It is positive for a misclassified image."""
    return compute_class_margins(logits, labels).amax(dim=1)


def compute_targeted_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the logit of each image's target class minus that of its true class."""
    return (logits.gather(1, targets[:, None]) - logits.gather(1, labels[:, None]))[:, 0]


def log_odds_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return log((1 − p) / p), where p is the probability of the true class.

    Its gradient has the direction of the cross-entropy gradient, but does not underflow.
    """
    return compute_class_margins(logits, labels).logsumexp(dim=1)
