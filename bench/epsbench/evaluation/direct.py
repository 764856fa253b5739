"""The interface of evaluations that search for no adversarial example, and so score the model themselves."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epsbench.core.attack import Attack, Target
from epsbench.core.batch import Batch
from epsbench.core.records import Outcome
from epsbench.core.threats import Threat
from epsbench.data.split import Split
from epsbench.runtime.optimized import OptimizedModel


class DirectEvaluation(Attack):
    """It is planned, sharded, cached and checked like an attack, but `evaluate_images` replaces `propose`."""

    trusts_gradients = False

    @abstractmethod
    def evaluate_images(self, model: OptimizedModel, images: Split, threat: Threat, device: torch.device) -> Outcome:
        """Return the outcome of `model` on the test `images` of one shard."""

    def list_parts(self, dataset_name: str, data_directory: Path) -> Sequence[dict[str, Any]]:
        """Return the settings of each part that has a record of its own."""
        return [{}]

    def inspect_inputs(self, images: Split) -> str:
        """Return a digest of the files that the evaluation of `images` reads. Raise InputError if they do not fit."""
        return ""

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Tensor:
        raise NotImplementedError(f"{self.name} has no adversarial examples")
