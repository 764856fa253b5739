"""Micro-batch sizes, bucketing and the out-of-memory retry."""

import logging

import torch

from epsbench.runtime.batching import run_bucketed
from epsbench.runtime.optimized import optimize_model
from support import WrappedModel, evaluate_attack, make_linear_problem


def raise_oom_above_limit(images):
    if len(images) > 10:
        raise torch.OutOfMemoryError
    return images


def test_bucketing_uses_few_sizes_and_little_padding():
    bucket_sizes = []

    def square_pixels(images):
        return images.flatten(1).square()

    def run_bucket(images):
        bucket_sizes.append(len(images))
        return square_pixels(images)

    def compute_logits_and_gradient(model, images):
        inputs = images.clone().requires_grad_()
        logits = model(inputs)
        return logits.detach(), torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), inputs)[0]

    for image_count in range(1, 513):
        images, previous_total = torch.rand(image_count, 1, 1, 2), sum(bucket_sizes)
        actual = compute_logits_and_gradient(lambda images: run_bucketed(run_bucket, images, 512), images)
        assert sum(bucket_sizes) - previous_total <= max(image_count + 7, 1.125 * image_count)
        torch.testing.assert_close(actual, compute_logits_and_gradient(square_pixels, images))
    assert set(bucket_sizes) == {8, 16, 32, 64, 128, 256, 512}


def test_cpu_micro_batches_use_few_sizes():
    model, images, _ = make_linear_problem(n=300)
    batch_sizes = []

    def record_batch_size(batch):
        batch_sizes.append(batch.shape[0])
        return batch

    optimized = optimize_model(WrappedModel(model, before=record_batch_size), images[:4], batch_size=64)
    batch_sizes.clear()
    for image_count in range(1, 301):
        torch.testing.assert_close(optimized(images[:image_count]), model(images[:image_count]))
    assert set(batch_sizes) == {*range(1, 16), 16, 32, 48, 64}


def test_attack_result_is_unchanged_by_out_of_memory_errors():
    model, images, labels = make_linear_problem()
    result = evaluate_attack(WrappedModel(model, raise_oom_above_limit), images, labels, "race", 0.01)
    assert result["survivors"] == model.compute_survivors(images, labels, "linf", 0.01)


def test_out_of_memory_error_halves_batch_size_and_is_logged(caplog):
    model, images, _ = make_linear_problem()
    optimized = optimize_model(WrappedModel(model, raise_oom_above_limit), images[:4], batch_size=16)
    with caplog.at_level(logging.INFO, "epsbench.runtime.batching"):
        torch.testing.assert_close(optimized(images), model(images))
    assert optimized.batch_size == optimized.unoptimized.batch_size == 8
    assert caplog.messages == ["out of memory at batch_size=16; retrying with batch_size=8"]
