"""Tests that `epsbench.evaluate` leaves the caller's state unchanged and reports failed jobs."""

import pytest
import torch
from torch import nn

import epsbench
from epsbench import InputError
from epsbench.core.errors import JobError
from support import (
    make_linear_problem,
)


def patch_forward(model):
    original_forward = model.forward
    model.forward = lambda images: original_forward(images.contiguous())
    return model


def bind_as_default(model):
    model.forward = lambda images, forward=model.forward: forward(images)
    return model


def capture_in_class(model):
    class Wrapper(nn.Module):
        def forward(self, images):
            return model(images)

    return Wrapper()


def capture_in_hook(model):
    wrapper = nn.Identity()
    wrapper.register_forward_hook(lambda _module, _inputs, images: model(images))
    return wrapper


@pytest.mark.parametrize("wrap", [patch_forward, bind_as_default, capture_in_class, capture_in_hook])
def test_evaluate_copies_modules_referenced_by_closures(wrap, robust_model, digits):
    images, labels = digits.images[:50], digits.labels[:50]
    expected = epsbench.evaluate(robust_model, images, labels, eps=0.15, attack="fgsm").headlines
    before = {name: tensor.clone() for name, tensor in robust_model.train().state_dict().items()}
    assert epsbench.evaluate(wrap(robust_model), images, labels, eps=0.15, attack="fgsm").headlines == expected
    torch.testing.assert_close(dict(robust_model.state_dict()), before, atol=0, rtol=0)
    assert robust_model.training
    assert all(parameter.requires_grad for parameter in robust_model.parameters())


def test_evaluate_rejects_uncopyable_module_in_train_mode(robust_model, digits):
    registry = {"network": robust_model.train()}
    wrapper = nn.Identity()
    wrapper.forward = lambda images: registry["network"](images)
    running_mean = robust_model.network[1].running_mean.clone()
    with pytest.raises(InputError, match="BatchNorm2d in train mode that is not one of its submodules"):
        epsbench.evaluate(wrapper, digits.images, digits.labels, eps=0.1)
    assert torch.equal(robust_model.network[1].running_mean, running_mean)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the seed is queued only until CUDA is initialized")
def test_autoattack_preserves_queued_cuda_seed():
    problem = make_linear_problem(n=4)
    torch.manual_seed(7)
    queued = list(torch.cuda._lazy_seed_tracker.get_calls())
    epsbench.evaluate(*problem, eps=0.01, attack="apgd-ce", set={"apgd-ce.iterations": 2})
    assert torch.cuda._lazy_seed_tracker.get_calls() == queued


def test_evaluate_error_includes_traceback_of_failed_job():
    class Failing(epsbench.Attack):
        name = "failing"

        def propose(self, model, batch, threat):
            return {}["absent"]

    with pytest.raises(JobError, match=r"(?s)KeyError.*in propose") as error:
        epsbench.evaluate(*make_linear_problem(), eps=0.01, attack=Failing)
    assert "logs" not in str(error.value).partition("\n")[0]
