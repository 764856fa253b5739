"""The search for each image's minimal adversarial radius among the radii of a sweep.

An adversarial example at one radius is valid at every larger radius. Bisection with one-step probes finds an upper
bound. Short searches, and then staged ones, lower it by one radius at a time until a search fails.
"""

from collections.abc import Callable
from fractions import Fraction

import numpy as np
from torch import Tensor

from epsbench_attacks.race.engine import SearchEngine
from epsbench_attacks.search import copy_to_device


class RadiusSearch:
    def __init__(self, engine: SearchEngine, radii: tuple[Fraction, ...]) -> None:
        self.engine = engine
        # Index −1 selects the appended 0, which deactivates an image that has no smaller radius to try.
        self.radii = np.array([*map(float, radii), 0])
        self.upper_indices = np.full(len(engine.batch), len(radii))
        """The index of the smallest radius at which each image has an adversarial example, or else len(radii)."""
        self.examples = engine.batch.images.clone()

    def find_minimal_radii(self, restart_count: int, caution: float) -> None:
        """Lower each image's upper index until a search fails or there is no smaller radius to try."""
        engine = self.engine
        self._bisect_radii()
        self._lower_radii(lambda: engine.run_first_targets(engine.tuning.screening[0]))
        self._lower_radii(lambda: engine.run_stages(restart_count, caution))

    def add_examples(self, rows: np.ndarray, points: Tensor, radius_indices: np.ndarray | int) -> None:
        """Store the verified adversarial examples `points` of the images `rows`, at `radius_indices`."""
        self.examples[copy_to_device(rows, points.device)] = points
        self.upper_indices[rows] = radius_indices

    def _lower_radii(self, run_search: Callable[[], object]) -> None:
        """Lower each image's upper index by one for as long as `run_search` succeeds at the next smaller radius."""
        is_pending = np.ones(len(self.upper_indices), dtype=bool)
        while (radii := self.radii[self.upper_indices - 1] * is_pending).any():
            self.engine.reset_search(radii)
            run_search()
            self._record_successes(self.upper_indices - 1)
            is_pending = self.engine.is_adversarial

    def _bisect_radii(self) -> None:
        """Lower the upper indices by bisection, running the probe on each image's first target."""
        engine, lower_indices = self.engine, np.full_like(self.upper_indices, -1 if self.radii[0] else 0)
        while (is_pending := self.upper_indices - lower_indices > 1).any():
            middle_indices = np.where(is_pending, (lower_indices + self.upper_indices) // 2, -1)
            engine.reset_search(self.radii[middle_indices])
            engine.run_first_targets(engine.tuning.probe)
            self._record_successes(middle_indices)
            lower_indices = np.where(engine.is_active, middle_indices, lower_indices)

    def _record_successes(self, radius_indices: np.ndarray) -> None:
        rows = np.flatnonzero(self.engine.is_adversarial)
        self.add_examples(
            rows, self.engine.best_points[copy_to_device(rows, self.examples.device)], radius_indices[rows]
        )
