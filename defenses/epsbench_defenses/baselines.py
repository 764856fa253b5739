"""Natural training, and the three multi-step defenses that UDR and ARMOR extend."""

from typing import Literal, Self

from pydantic import model_validator

from epsbench.core.defense import Defense, Objective, Setup
from epsbench.core.settings import Count, NonNegative, Positive
from epsbench.core.threats import ALL_NORMS, Threat
from epsbench_attacks.iterative import get_default_step_size
from epsbench_defenses.minimax import MartLoss, Minimax, TradesLoss
from epsbench_defenses.searches import HardBall, check_step_size


class Natural(Defense):
    """Cross-entropy on clean images."""

    name = "natural"
    norms = ALL_NORMS
    uses_threat = False

    def objective(self, setup: Setup) -> Objective:
        objective = Objective(setup)
        objective.graph_safe = True
        return objective


class MultiStepDefense(Defense):
    """The base class of defenses whose inner search takes several projected ascent steps."""

    norms = ALL_NORMS

    steps: Count = 10
    """Steps of the inner search."""
    step_size: Positive | None = None
    """Step size as a fraction of eps. The default is 2.5/steps, clamped to [1/4, 1.25]."""
    batchnorm: Literal["eval", "train"] = "eval"
    """BatchNorm mode of the inner search. Neither mode updates the running statistics."""

    @model_validator(mode="after")
    def _check_step_size(self) -> Self:
        check_step_size(self.steps, self.step_size)
        return self

    @property
    def resolved_step_size(self) -> float:
        return self.step_size or get_default_step_size(self.steps)

    def search(self, threat: Threat) -> HardBall:
        """Return a new inner search for `threat`. Override it to combine this defense's loss with another search."""
        return HardBall(threat, self.steps, self.resolved_step_size)

    def passes(self) -> int:
        return self.steps + 1


class Pgd(MultiStepDefense):
    """Cross-entropy on PGD examples (Madry et al., 2018)."""

    name = "pgd"

    def objective(self, setup: Setup) -> Objective:
        return Minimax(setup, self.search(setup.threat), self.batchnorm == "train")


class Trades(MultiStepDefense):
    """CE(x) + β KL(p(x) ‖ p(x̃)) (Zhang et al., 2019)."""

    name = "trades"

    beta: NonNegative = 6.0
    """Weight of the divergence."""

    def objective(self, setup: Setup) -> Objective:
        return TradesLoss(setup, self.search(setup.threat), self.batchnorm == "train", self.beta)

    def passes(self) -> int:
        return self.steps + 3


class Mart(MultiStepDefense):
    """Boosted cross-entropy + β (1 − p_y(x)) KL(p(x) ‖ p(x̃)) (Wang et al., 2020)."""

    name = "mart"

    beta: NonNegative = 5.0
    """Weight of the divergence."""

    def objective(self, setup: Setup) -> Objective:
        return MartLoss(setup, self.search(setup.threat), self.batchnorm == "train", self.beta)

    def passes(self) -> int:
        return self.steps + 2
