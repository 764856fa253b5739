"""The three ARMOR variants of the authors' poster, with the settings of their released runs."""

from typing import Annotated, Literal

from pydantic import Field

from epsbench.core.defense import Objective, Setup
from epsbench.core.settings import NonNegative, Number, UnitInterval
from epsbench_defenses.armor.defense import Armor, ArmorObjective
from epsbench_defenses.baselines import Mart, Pgd, Trades
from epsbench_defenses.minimax import WholeMartLoss

_CIFAR100_SETTINGS = {"divergence": "kl", "duals": "exact", "kappa": 0.12, "radius": 0.2}


class ArmorUdrPgd(Armor, Pgd):
    """ARMOR_α on PGD training, with transport in UDR's soft ball (arXiv:2309.03791)."""

    name = "armor-udr-pgd"
    stays_in_ball = False
    presets = {"cifar100": _CIFAR100_SETTINGS | {"cost_scale": 2e-6}}

    cost: Literal["hard", "soft", "power"] = "soft"
    """Transport cost: the hard ball, UDR's soft ball, or a power of ‖δ‖."""


class ArmorTrades(Armor, Trades):
    """ARMOR_α on TRADES, with half of the loss on clean images (arXiv:2309.03791)."""

    name = "armor-trades"
    presets = {"cifar100": _CIFAR100_SETTINGS | {"clean_share": 0.97}}

    beta: NonNegative = 19.0
    """Weight of the divergence."""
    clean_share: UnitInterval = 0.5
    """t, the weight of the cross-entropy on clean images."""


class ArmorMart(Armor, Mart):
    """ARMOR_α on MART, with a search that ascends the whole MART loss (arXiv:2309.03791)."""

    name = "armor-mart"
    # With ρ = 1, an example whose loss is below 1 has zero weight. On these data sets nearly every loss is below 1.
    presets = {name: {"rho0": -0.35} for name in ("digits", "mnist", "fashion-mnist")} | {
        "cifar100": _CIFAR100_SETTINGS | {"radius": 0.002, "clean_share": 0.8}
    }

    beta: NonNegative = 6.0
    """Weight of the divergence."""
    order: Annotated[Number, Field(gt=1)] = 10.0
    """α, the order of the alpha and Rényi divergences."""
    dual_rate: NonNegative = 6e-6
    """Learning rate of λ and ρ, if duals=learned."""
    rho0: Number = 1.0
    """Initial ρ, if duals=learned."""

    def objective(self, setup: Setup) -> Objective:
        base = WholeMartLoss(setup, self.search(setup.threat), self.batchnorm == "train", self.beta)
        return ArmorObjective(base, self)
