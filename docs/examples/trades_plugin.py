"""TRADES with an added penalty on the change of the features."""

from torch import Tensor

from epsbench import Batch, Network, Objective, Setup
from epsbench_defenses.baselines import Trades
from epsbench_defenses.minimax import TradesLoss


class FeatureLoss(TradesLoss):
    def losses(self, net: Network, batch: Batch, inputs: Tensor) -> Tensor:
        clean_logits, clean_features = net.run_with_features(batch.images)
        logits, features = net.run_with_features(inputs)
        penalty = (features - clean_features).square().mean(dim=1)
        return self.compute_logit_losses(logits, clean_logits, batch.labels) + penalty


class FeatureTrades(Trades):
    """TRADES + the mean squared change of the features."""

    name = "feature-trades"

    def objective(self, setup: Setup) -> Objective:
        return FeatureLoss(setup, self.search(setup.threat), self.batchnorm == "train", self.beta)
