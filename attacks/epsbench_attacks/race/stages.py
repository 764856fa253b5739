"""The schema of tuning.toml, which holds the stages of `race` and the constants of its calibration."""

import math
import tomllib
from pathlib import Path

from epsbench.core.settings import Settings


class Stage(Settings):
    """A projected ascent of the targeted margin. Sizes are multiples of the radius, and decay with the step index."""

    threshold: float = 0
    """The largest relative gap with which a trial enters the stage, unless calibration raises it."""
    top_k: int | None = None
    """Only this many trials of an image enter, in descending order of margin."""
    step_count: int
    step_size: float
    """The size of the first step. Later steps follow a cosine schedule."""
    noise: float = 0
    """The initial standard deviation of the noise at which gradients are taken, which smooths out plateaus."""
    relaxation: float = 0
    """The initial excess radius. As in Constraint Relaxation, the ball shrinks to its true size during the stage."""
    starts_from_best: bool = False
    """Whether trials start from their image's best point, rather than from the center of the feasible set."""
    has_restarts: bool = False
    """Whether up to `finals` restarts run side by side. Restart k admits trials within 1/k of the threshold."""
    is_exact: bool = True
    """If False, the stage may run in bfloat16."""

    def get_step_size(self, step: int) -> float:
        return self.step_size * (1 + math.cos(math.pi * step / self.step_count)) / 2


class Tuning(Settings):
    momentum: float
    annealing_fraction: float
    """The fraction of a stage's steps over which its noise and relaxation decay to 0."""
    pilot_count: int
    """This many trials, spread over all target ranks, enter the first screening stage whatever their gap."""
    min_sample_count: int
    """A stage that fewer trials have run scales its threshold by the same factor as the stage before it."""
    tail_factor: float
    """A calibrated threshold lies this many standard deviations above the mean remaining gain."""
    min_threshold_growth: float
    """A stage runs again for more trials only if its threshold has grown by this factor."""
    min_success_rate: float
    """Restarts are repeated with new noise while they succeed on at least this fraction of their images."""
    min_radius_ratio: float
    """In a sweep, thresholds are proportional to the radius, down to this fraction of the mean radius."""
    probe: Stage
    screening: tuple[Stage, ...]
    refinement: tuple[Stage, ...]


def _load_tuning(*file_names: str) -> Tuning:
    """Return the constants of `file_names`, of which a later file replaces the top-level keys of an earlier one."""
    tables = (tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8")) for name in file_names)
    return Tuning.parse({key: value for table in tables for key, value in table.items()})


TUNING = _load_tuning("tuning.toml")
SPARSE_TUNING = _load_tuning("tuning.toml", "sparse_tuning.toml")
