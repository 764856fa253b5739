"""A benchmark and leaderboard harness for adversarial robustness.

Names are imported on first use, so that the command line starts without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epsbench.api import evaluate, plan, run
    from epsbench.core.attack import Attack, Proposal, Target
    from epsbench.core.batch import Batch
    from epsbench.core.defense import Defense, Network, Objective, Setup
    from epsbench.core.epoch_report import EpochReport
    from epsbench.core.errors import InputError
    from epsbench.core.threats import Threat
    from epsbench.models.loading.trained import load_model
    from epsbench.reporting.results import Results

__all__ = [
    "Attack",
    "Batch",
    "Defense",
    "EpochReport",
    "InputError",
    "Network",
    "Objective",
    "Proposal",
    "Results",
    "Setup",
    "Target",
    "Threat",
    "evaluate",
    "load_model",
    "plan",
    "run",
]

_EXPORTS_BY_MODULE = {
    "api": ("evaluate", "plan", "run"),
    "core.attack": ("Attack", "Proposal", "Target"),
    "core.batch": ("Batch",),
    "core.defense": ("Defense", "Network", "Objective", "Setup"),
    "core.epoch_report": ("EpochReport",),
    "core.errors": ("InputError",),
    "core.threats": ("Threat",),
    "models.loading.trained": ("load_model",),
    "reporting.results": ("Results",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"epsbench.{module}"), name)
    raise AttributeError(f"module 'epsbench' has no attribute {name!r}")
