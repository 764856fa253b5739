"""`eps-sweep`: accuracy as a function of eps, computed with the search engine of `race`."""

from fractions import Fraction
from typing import Annotated, ClassVar

import numpy as np
from pydantic import AfterValidator, Field

from epsbench.core.attack import Proposal, Target
from epsbench.core.batch import Batch
from epsbench.core.errors import InputError
from epsbench.core.gradient_masking import detect_flat_gradients
from epsbench.core.roles import Role
from epsbench.core.settings import CommaList, Positive
from epsbench.core.threats import Radius, Threat
from epsbench_attacks.race.attack import PrunedSearchAttack, RestartCount
from epsbench_attacks.race.engine import SearchEngine
from epsbench_attacks.race.masking import BLACK_BOX_SUCCESS_WARNING, mitigate_masking, run_black_box_check
from epsbench_attacks.race.radius_search import RadiusSearch
from epsbench_attacks.search import copy_to_device

SortedRadii = Annotated[
    tuple[Radius, ...], CommaList, Field(max_length=256), AfterValidator(lambda radii: tuple(sorted(set(radii))))
]


class EpsSweep(PrunedSearchAttack):
    """Accuracy as a non-increasing function of eps, from each image's minimal adversarial radius."""

    name = "eps-sweep"
    version = 5
    comparable_versions = (4,)
    role: ClassVar[Role] = "sweep"

    eps: SortedRadii = ()
    """The radii, such as 0,2/255,4/255. The default is 17 radii from 0 to twice the threat's eps."""
    finals: RestartCount = 4
    """Number of restarts for the trials nearest the boundary. With 0, all refinement stages are skipped."""
    caution: Positive = 0.6
    """Multiplier of every pruning threshold and of each stage's trials per image. Larger values prune less."""

    @property
    def label(self) -> str:
        """The label without the `eps` setting, because each result states its own radius."""
        return super(EpsSweep, self.model_copy(update={"eps": ()})).label

    def get_radii(self, threat: Threat) -> tuple[Fraction, ...]:
        radii = (threat.eps * index / 8 for index in range(17))
        return self.eps or tuple(sorted({Fraction(round(each)) if threat.is_discrete else each for each in radii}))

    def check_threat(self, threat: Threat) -> None:
        try:
            for radius in self.eps[::-1]:
                Threat.parse({"norm": threat.norm, "eps": radius})
        except InputError as error:
            raise InputError(f"eps-sweep.eps: {error}") from None

    def passes(self) -> int:
        return 100

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Proposal:
        radii = self.get_radii(threat)
        max_threat = threat.model_copy(update={"eps": radii[-1]})
        mitigation = mitigate_masking(model, batch, max_threat, self.eot_draws)
        search = RadiusSearch(SearchEngine(mitigation.model, batch, max_threat, self.targets), radii)
        search.find_minimal_radii(self.finals, self.caution)
        warnings = mitigation.warnings or self._run_black_box_check(model, threat, search)
        device = batch.images.device
        robust_batch = batch[copy_to_device(np.flatnonzero(search.upper_indices == len(radii)), device)]
        if not warnings and (warning := detect_flat_gradients(mitigation.model, robust_batch, max_threat)):
            warnings = (warning,)
        radius_indices = copy_to_device(np.minimum(search.upper_indices, len(radii) - 1), device)
        return Proposal(search.examples, radius_indices, mitigation.notes, warnings)

    def _run_black_box_check(self, model: Target, threat: Threat, search: RadiusSearch) -> tuple[str, ...]:
        """Attack the images that are robust at the median radius with a black-box search, and warn if it succeeds."""
        radii, engine = self.get_radii(threat), search.engine
        middle_index = len(radii) // 2
        middle_threat = threat.model_copy(update={"eps": radii[middle_index]})
        robust_rows = engine.sort_by_clean_margin(np.flatnonzero(search.upper_indices > middle_index))
        rows, points = run_black_box_check(model, engine.batch, middle_threat, robust_rows)
        search.add_examples(rows, points, middle_index)
        return (BLACK_BOX_SUCCESS_WARNING,) if len(rows) else ()
