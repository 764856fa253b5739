"""The argument of the `on_epoch` callback."""

from dataclasses import dataclass

from epsbench.core.threats import Threat


@dataclass(frozen=True, kw_only=True)
class EpochReport:
    model: str
    """The label of the defense."""
    threat: Threat
    seed: int
    epoch: int
    """The number of the epoch that has just ended, which counts from 1."""
    epoch_count: int
    loss: float
    clean: float | None
    """The validation accuracy in [0, 1], or None without validation images."""
    robust: float | None
    seconds: float
    metrics: dict[str, float]
