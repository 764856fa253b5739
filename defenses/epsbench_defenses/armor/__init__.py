"""ARMOR_D (Birrell and Ebrahimi, arXiv:2309.03791): joint adversarial transport and reweighting."""

from epsbench_defenses.armor.defense import Armor
from epsbench_defenses.armor.divergences import KL, Alpha, Divergence, Renyi
from epsbench_defenses.armor.exact import Solution, UnboundedDual, solve
from epsbench_defenses.armor.weightings import ExactWeighting, LearnedWeighting

__all__ = [
    "KL",
    "Alpha",
    "Armor",
    "Divergence",
    "ExactWeighting",
    "LearnedWeighting",
    "Renyi",
    "Solution",
    "UnboundedDual",
    "solve",
]
