"""The settings that change during a training and that a CUDA graph cannot read from a tensor."""

import math
from dataclasses import dataclass
from fractions import Fraction

from epsbench.core.defense import Defense
from epsbench.core.recipe import Recipe

_RADIUS_LEVEL_COUNT = 16  # Each level needs another capture of the training step.


@dataclass(frozen=True)
class Phase:
    radius_scale: Fraction
    """The training radius, as a fraction of eps."""
    uses_awp: bool


def get_phase(defense: Defense, recipe: Recipe, completed_epochs: float) -> Phase:
    """Return the phase of the step that follows `completed_epochs`, which is usually not an integer."""
    progress = completed_epochs / recipe.eps_warmup if recipe.eps_warmup else 1
    level = min(_RADIUS_LEVEL_COUNT, math.floor(progress * _RADIUS_LEVEL_COUNT) + 1)
    return Phase(Fraction(level, _RADIUS_LEVEL_COUNT), bool(defense.awp) and completed_epochs >= defense.awp_start)
