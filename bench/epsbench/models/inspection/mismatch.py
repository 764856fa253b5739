"""Detects preprocessing or an architecture that does not match a model's weights.

Noisy or shifted data also changes the inputs of BatchNorm layers, so a large deviation alone is never reported. A
mismatch is reported only if a specific correction explains the deviation. docs/performance.md has the measurements.

Each `_check_*` function returns a warning that names the correction, or None.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from epsbench.core.batch import Batch
from epsbench.models.inspection.batchnorm_statistics import measure_deviations, use_batch_statistics
from epsbench.models.inspection.normalization import IDENTITY, WELL_KNOWN, Normalization
from epsbench.models.inspection.probe import MATCHING_DEVIATION, ModelProbe, is_significant_gain

_DATA_STATISTICS = "these images' own statistics"
_MIN_IMAGE_COUNT = 8
_MISMATCHED_DEVIATION = 0.6
# Ordinary images have at least this pixel std. Below it, a larger input scale can help a correctly loaded model.
_MIN_PIXEL_STD = 0.17
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"ReLU": F.relu, "SiLU": F.silu, "GELU": F.gelu}


@dataclass(frozen=True)
class Sample:
    batch: Batch
    is_standard_data: bool
    """Whether the images come from a built-in data set, and so are known to be neither corrupted nor shifted."""
    is_adversarial: bool = False
    """Whether the images are saved adversarial examples, on which any change to the model raises the accuracy."""


def detect_mismatch(probe: ModelProbe, sample: Sample) -> str | None:
    """Return a warning if `probe`, which runs on `sample.batch`, shows wrong preprocessing or a wrong architecture."""
    if sample.is_adversarial or probe.model.is_stochastic or probe.model.is_batch_dependent:
        return None
    if len(sample.batch) < _MIN_IMAGE_COUNT or not probe.deviations:
        return _check_double_normalization(probe) or _check_normalization_by_accuracy(probe, sample)
    return (
        _check_normalization_by_statistics(probe, sample)
        or _check_activations(probe)
        or _check_unexplained_deviation(probe, sample)
    )


def _check_double_normalization(probe: ModelProbe) -> str | None:
    if probe.applied_normalization and probe.own_normalization and not probe.applied_normalization.is_close(IDENTITY):
        return f"the input is normalized twice. {_format_advice(probe, probe.own_normalization)}"
    return None


def _check_normalization_by_statistics(probe: ModelProbe, sample: Sample) -> str | None:
    current = probe.deviations[0]
    if current.total < MATCHING_DEVIATION:
        return None
    hypotheses = _list_hypotheses(probe)
    deviations = {name: probe.measure_first_layer(normalization) for name, normalization in hypotheses.items()}
    threshold = min(current.total / 2, _MISMATCHED_DEVIATION)
    plausible_names = [name for name, deviation in deviations.items() if deviation.total < threshold]
    for name in sorted(plausible_names, key=lambda name: deviations[name].total)[:2]:
        normalization, deviation = hypotheses[name], deviations[name]
        is_explained_by_shift = _is_explained_by_shift(probe, normalization)
        is_weak_evidence = name == _DATA_STATISTICS or deviation.total > MATCHING_DEVIATION
        if is_explained_by_shift and is_weak_evidence and not sample.is_standard_data:
            continue
        is_conclusive = deviation.mean_shift < current.mean_shift / 2 and not is_explained_by_shift
        if is_conclusive or (
            _has_ordinary_contrast(probe, sample)
            and is_significant_gain(probe.compute_correct_mask(normalization), probe.correct_mask)
        ):
            return (
                f"the preprocessing looks wrong: the first BatchNorm layer's input deviates from its training "
                f"statistics by {current.total:.2f}, and by {deviation.total:.2f} with {name}. "
                f"{_format_advice(probe, normalization)}"
            )
    return None


def _check_normalization_by_accuracy(probe: ModelProbe, sample: Sample) -> str | None:
    # Accuracy far below chance indicates adversarial images, on which any change to the input helps.
    if not (0.25 / probe.model.class_count <= probe.accuracy <= 0.9 and _has_ordinary_contrast(probe, sample)):
        return None
    hypotheses = _list_hypotheses(probe, should_include_rgb=False)
    correct_masks = {
        name: probe.compute_correct_mask(normalization)
        for name, normalization in hypotheses.items()
        if sample.is_standard_data or not _is_explained_by_shift(probe, normalization)
    }
    if not correct_masks:
        return None
    best_name = max(correct_masks, key=lambda name: correct_masks[name].sum().item())
    if not is_significant_gain(correct_masks[best_name], probe.correct_mask):
        return None
    return (
        f"the preprocessing looks wrong: accuracy on {len(sample.batch)} clean images is {probe.accuracy:.0%}, and "
        f"{correct_masks[best_name].float().mean():.0%} with {best_name}. "
        f"{_format_advice(probe, hypotheses[best_name])}"
    )


def _check_activations(probe: ModelProbe) -> str | None:
    if probe.max_deviation < 1.5 * max(MATCHING_DEVIATION / 2, probe.deviations[0].total):
        return None
    max_deviations = {}
    for name, activation in _ACTIVATIONS.items():
        with _ActivationOverride(activation):
            deviations = measure_deviations(probe.batchnorms, probe.model, probe.batch.images)
        max_deviations[name] = max(deviation.total for deviation in deviations)
    best_name = min(max_deviations, key=max_deviations.__getitem__)
    if max_deviations[best_name] > min(probe.max_deviation / 2, 1.5 * MATCHING_DEVIATION):
        return None
    return (
        f"the activation function looks wrong: a BatchNorm layer's input deviates from its training statistics by "
        f"{probe.max_deviation:.2f}, and by {max_deviations[best_name]:.2f} with {best_name}. "
        f"Pass a --model that has {best_name} activations"
    )


def _check_unexplained_deviation(probe: ModelProbe, sample: Sample) -> str | None:
    # Corrupted images are indistinguishable from a mismatch of unknown cause, so only built-in data sets are checked.
    if probe.max_deviation < _MISMATCHED_DEVIATION or not sample.is_standard_data:
        return None
    with use_batch_statistics(probe.model):
        adapted_mask = probe.compute_correct_mask()
    if not is_significant_gain(adapted_mask, probe.correct_mask):
        return None
    if probe.deviations[0].total >= MATCHING_DEVIATION:
        cause = "the preprocessing looks wrong"
        advice = "Pass the --mean and --std that the model was trained with"
    else:
        cause = "the architecture does not seem to match the weights"
        advice = "Check the activations and shortcuts, and pass the training code's model with --model FILE.py:FACTORY"
    return (
        f"{cause}: a BatchNorm layer's input deviates from its training statistics by {probe.max_deviation:.2f}, and "
        f"accuracy on {len(sample.batch)} clean images rises from {probe.accuracy:.0%} to "
        f"{adapted_mask.float().mean():.0%} with batch statistics. {advice}"
    )


def _list_hypotheses(probe: ModelProbe, should_include_rgb: bool = True) -> dict[str, Normalization]:
    """Return the normalizations that the model may have been trained with, by name.

    `should_include_rgb` adds the well-known per-channel normalizations, which accuracy alone cannot distinguish from
    the statistics of the images.
    """
    mean, std = probe.channel_moments
    hypotheses = {"no normalization": IDENTITY}
    if probe.applied_normalization and probe.own_normalization:
        hypotheses["only the model's own normalization"] = probe.own_normalization
    hypotheses |= {
        name: normalization
        for name, normalization in WELL_KNOWN.items()
        if len(normalization.mean) == 1 or (len(mean) == 3 and should_include_rgb)
    }
    return hypotheses | {_DATA_STATISTICS: Normalization.from_tensors(mean, std.clamp_min(0.02))}


def _has_ordinary_contrast(probe: ModelProbe, sample: Sample) -> bool:
    return sample.is_standard_data or probe.moment_images.std(correction=0).item() >= _MIN_PIXEL_STD


def _is_explained_by_shift(probe: ModelProbe, hypothesis: Normalization) -> bool:
    """Return whether a correctly loaded model could also appear to expect `hypothesis` under distribution shift."""
    if probe.applied_normalization and (probe.own_normalization or hypothesis == IDENTITY):
        return False
    # If `current` is correct, `pixels` follows the training distribution. The range [0, 1] bounds its variance.
    current = probe.applied_normalization or probe.own_normalization or IDENTITY
    pixels = current.denormalize_inputs(hypothesis.normalize_images(probe.moment_images))
    return bool(pixels.var(correction=0) < 1.5 * pixels.mean() * (1 - pixels.mean()))


def _format_advice(probe: ModelProbe, expected: Normalization) -> str:
    if expected == probe.own_normalization:
        return f"The model already applies its own normalization, with {expected}; omit --mean and --std"
    if probe.own_normalization:
        return f"The model applies its own normalization, with {probe.own_normalization}; correct it in its code"
    if expected == IDENTITY:
        return "The model seems to take images in [0, 1]; omit --mean and --std"
    return f"Pass the --mean and --std that the model was trained with, probably {expected.format_options()}"


class _ActivationOverride(TorchFunctionMode):
    """Replaces each of `_ACTIVATIONS` with `activation`, whether it is called as a layer, a function or a method."""

    def __init__(self, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._activation = activation

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not args or name.rstrip("_") not in map(str.lower, _ACTIVATIONS):
            return func(*args, **kwargs)
        result = self._activation(args[0])
        return args[0].copy_(result) if name.endswith("_") or kwargs.get("inplace") else result
