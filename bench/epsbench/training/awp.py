"""Adversarial weight perturbation (AWP; Wu, Xia and Wang, 2020), for the `awp` setting.

The training gradient is taken at  wₗ + γ ‖wₗ‖ gₗ / ‖gₗ‖,  where gₗ is the loss's gradient at the weights wₗ of layer l.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from epsbench.models.inspection.batchnorm_statistics import use_batch_statistics
from epsbench.training.sharding import SingleProcess


@contextmanager
def apply_awp(
    model: nn.Module, compute_loss: Callable[[], Tensor], relative_radius: float, processes: SingleProcess
) -> Iterator[None]:
    """Perturb the weights of `model` inside the context, with γ = `relative_radius`, and restore them afterwards.

    Frozen parameters and those with fewer than two dimensions, such as biases, are not perturbed. The extra forward
    pass does not update BatchNorm's running statistics.
    """
    weights = [weight for weight in model.parameters() if weight.ndim > 1 and weight.requires_grad]
    with use_batch_statistics(model):
        gradients = torch.autograd.grad(compute_loss(), weights, materialize_grads=True)
    originals = [weight.detach().clone() for weight in weights]
    for weight, original, gradient in zip(weights, originals, gradients, strict=True):
        processes.sum_in_place(gradient.detach())
        weight.detach().add_(gradient.detach() * (relative_radius * original.norm() / (gradient.norm() + 1e-20)))
    yield
    for weight, original in zip(weights, originals, strict=True):
        weight.detach().copy_(original)
