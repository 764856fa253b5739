"""The TRADES and MART losses on fixed logits."""

import pytest
import torch

from epsbench import Setup, Threat
from epsbench_defenses.minimax import MartLoss, TradesLoss
from epsbench_defenses.searches import HardBall

THREAT = Threat(eps=0.1)
SETUP = Setup(THREAT, 4, (1, 2, 2), 3, 4, 2)


def test_trades_and_mart_losses_match_fixed_values():
    clean_logits, logits, labels = torch.tensor([[2.0, 1, 0]]), torch.tensor([[1, 1.5, 0]]), torch.tensor([0])
    search = HardBall(THREAT, 1, 1)
    trades, mart = TradesLoss(SETUP, search, False, 6), MartLoss(SETUP, search, False, 5)
    assert trades.compute_logit_losses(logits, clean_logits, labels).item() == pytest.approx(1.844014, abs=1e-5)
    assert mart.compute_logit_losses(logits, clean_logits, labels).item() == pytest.approx(2.295488, abs=1e-5)


def test_trades_gradient_is_finite_when_probability_underflows():
    clean_logits = torch.tensor([[200.0, 0, 0]], requires_grad=True)
    trades = TradesLoss(SETUP, HardBall(THREAT, 1, 1), False, 6)
    trades.compute_logit_losses(torch.zeros(1, 3), clean_logits, torch.tensor([0])).backward()
    assert clean_logits.grad.isfinite().all()
