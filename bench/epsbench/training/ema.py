"""An exponential moving average (EMA) of a model's weights, for the `weight_averaging` setting.

w̄ ← d w̄ + (1 − d) w,  with d = min(decay, (1 + k) / (10 + k)) at step k of the average. Until k = 0, w̄ = w.
"""

from torch import Tensor, nn


def update_ema(ema_model: nn.Module, model: nn.Module, decay: float, step_index: Tensor) -> None:
    """Move the floating-point parameters and buffers of `ema_model` toward those of `model`."""
    # The decay is lower in early steps, so that the random initial weights leave the average quickly.
    update_weight = (9 / (10 + step_index.clamp_min(-1))).clamp_min(1 - decay)
    averages, currents = (each.state_dict(keep_vars=True).values() for each in (ema_model, model))
    for average, current in dict(zip(averages, currents, strict=True)).items():  # A tied weight is updated once.
        if average.is_floating_point():
            average.detach().lerp_(current.detach(), update_weight)
