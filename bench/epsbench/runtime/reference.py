"""The user's unoptimized model, in eval mode and float32. Every prediction that is scored comes from it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from epsbench.core.errors import InputError, format_exception
from epsbench.core.seeding import fork_seeded_rng
from epsbench.runtime.outputs import extract_scores

_MODE_DEPENDENT_LAYERS = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)


class ReferenceModel(nn.Module):
    """Adapts `model` to return float32 logits, and detects its properties by running it on the images in `probe`.

    `model` is modified in place, so it must be the harness's own copy. `class_count` is the data set's number of
    classes, which selects the logits if the model has several outputs.
    """

    def __init__(self, model: nn.Module, probe: Tensor, class_count: int | None = None) -> None:
        super().__init__()
        self.model, self._data_class_count = prepare_for_inference(model, probe.device), class_count
        self.has_probability_outputs = False
        self.returns_tensor = True
        self._should_duplicate_single_image = False
        self._should_detach_input = False
        # A model that squeezes its output needs two images.
        probe = probe if len(probe) > 1 else torch.cat([probe, 1 - probe])

        def run_model(images: Tensor) -> Any:
            output = self.model(images)
            self.returns_tensor = isinstance(output, Tensor)
            return output

        try:
            with torch.no_grad(), fork_seeded_rng("probe"), _reject_external_training_layers(self.model):
                scores, *repeated_scores = (self._compute_scores(run_model, probe) for _ in range(4))
                mixed_batch_scores = self._compute_scores(self.model, torch.cat([probe[:1], 1 - probe]))[:1]
                self.has_probability_outputs = self._detect_probability_outputs(scores, probe)
        except InputError:
            raise
        except Exception as error:
            batch_shape = "×".join(map(str, probe.shape))
            raise InputError(
                f"the model fails on a batch of {batch_shape} images with {format_exception(error)}"
            ) from error
        self.class_count = max(2, scores.shape[1])
        scale = scores.nan_to_num(0, 0, 0).abs().max().item()
        self.is_stochastic = not all(
            torch.allclose(scores, repeat, rtol=1e-4, atol=1e-5 * scale, equal_nan=True) for repeat in repeated_scores
        )
        self.is_batch_dependent = not (
            self.is_stochastic
            or torch.allclose(scores[:1], mixed_batch_scores, rtol=1e-2, atol=1e-2 * scale, equal_nan=True)
        )
        with fork_seeded_rng("probe"):
            self._should_duplicate_single_image = not self._accepts_single_image(probe, scores.shape[1])
            self._should_detach_input = not self._is_differentiable(probe)

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_logits(self.model, images)

    def compute_logits(self, network: Callable[[Tensor], Any], images: Tensor) -> Tensor:
        """Return the logits of `network`, which is the model or an optimized copy of it, with a column per class."""
        scores = self._compute_scores(network, images)
        if images.requires_grad and not scores.requires_grad:
            # A model that detaches its input then has a zero gradient, rather than none.
            scores = scores + 0 * images[:, :1, 0, 0]
        if scores.shape[1] == 1:
            negative_class_scores = 1 - scores if self.has_probability_outputs else torch.zeros_like(scores)
            scores = torch.cat([negative_class_scores, scores], dim=1)
        return scores.clamp_min(torch.finfo(torch.float32).tiny).log() if self.has_probability_outputs else scores

    def _compute_scores(self, network: Callable[[Tensor], Any], images: Tensor) -> Tensor:
        inputs = images.detach() if self._should_detach_input else images
        if self._should_duplicate_single_image and len(images) == 1:
            inputs = torch.cat([inputs, inputs])
        # The clone protects the caller's images from the model's in-place operations.
        output = network(inputs.clone(memory_format=torch.contiguous_format))
        scores = extract_scores(output, len(inputs), self._data_class_count).to(images.device)
        return scores if len(inputs) == len(images) else scores[:1]

    def _detect_probability_outputs(self, scores: Tensor, probe: Tensor) -> bool:
        if scores.shape[1] > 1:
            return bool((scores >= 0).all() and ((scores.sum(dim=1) - 1).abs() < 1e-3).all())
        # A single logit may lie in [0, 1] for a few images, but only a sigmoid's output does for extreme ones too.
        binary_noise = torch.rand(8, *probe.shape[1:]).round().to(probe.device)
        extremes = torch.cat([binary_noise, 1 - binary_noise, 100 * (binary_noise - 0.5), 100 * (0.5 - binary_noise)])
        for images in extremes.split(8):
            with suppress(AssertionError, ValueError):  # The model accepts only images in [0, 1].
                scores = torch.cat([scores, self._compute_scores(self.model, images)])
        return bool(((scores >= 0) & (scores <= 1) | scores.isnan()).all())

    def _accepts_single_image(self, probe: Tensor, column_count: int) -> bool:
        try:
            with torch.no_grad():
                return self._compute_scores(self.model, probe[:1]).shape == (1, column_count)
        except torch.OutOfMemoryError:
            raise
        except (InputError, RuntimeError, IndexError, ValueError):
            return False

    def _is_differentiable(self, probe: Tensor) -> bool:
        """Return False if the model raises under autograd, as `Tensor.numpy` and operations without a derivative do."""
        images = probe[:2].detach().requires_grad_()
        try:
            with torch.enable_grad():
                torch.autograd.grad(self(images).sum(), images)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
        return True


def prepare_for_inference(model: nn.Module, device: torch.device | str) -> nn.Module:
    """Put `model` in eval mode and float32 on `device`, without gradients for its parameters, and return it."""
    # The calls are not chained, because an override of these methods may return None.
    model.float()
    model.to(device)
    model.requires_grad_(False)
    model.eval()
    enable_rnn_backward(model)
    return model


def enable_rnn_backward(model: nn.Module) -> None:
    """Put the RNNs of `model` in train mode without dropout, because cuDNN has no backward pass in eval mode."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.dropout, layer.training = 0.0, True


@contextmanager
def _reject_external_training_layers(model: nn.Module) -> Iterator[None]:
    """Raise InputError before `model` runs a train-mode layer outside its submodules, which the user still owns."""
    submodules = set(model.modules())

    def check_layer(layer: nn.Module, _inputs: Any) -> None:
        if isinstance(layer, _MODE_DEPENDENT_LAYERS) and layer.training and layer not in submodules:
            raise InputError(
                f"the model calls a {type(layer).__name__} in train mode that is not one of its submodules. epsbench "
                "never changes your modules: assign it as an attribute of the model, or call .eval() on it"
            )

    with nn.modules.module.register_module_forward_pre_hook(check_layer):
        yield
