"""The mutable state of an optimized model."""

from dataclasses import dataclass, field

import torch

from epsbench.runtime.backends.loss_scaling import OverflowFlag
from epsbench.runtime.batching import MicroBatcher
from epsbench.runtime.cost import PassCounter


@dataclass(frozen=True)
class RuntimeState:
    """The objects that all views of one model share."""

    batcher: MicroBatcher
    overflow_flag: OverflowFlag
    device: torch.device
    passes: PassCounter = field(default_factory=PassCounter)
    used_backends: set[str] = field(default_factory=set)
    """The names of the backends that have run a call since the evaluator last cleared this set."""
