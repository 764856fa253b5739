"""Checks each backend, in each dtype that attacks use on the device, against the reference model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from epsbench.core.attack import compute_targeted_margin
from epsbench.core.seeding import fork_seeded_rng
from epsbench.doctor.networks import CLASS_COUNT, build_network, make_images
from epsbench.doctor.results import DoctorResult, run_check
from epsbench.runtime import devices
from epsbench.runtime.agreement import DisagreementError, compare_outputs
from epsbench.runtime.backends.base import BackendNotApplicableError, BackendOption, ReferenceBackend
from epsbench.runtime.backends.compilation import CompileBackend
from epsbench.runtime.fallback import Implementation
from epsbench.runtime.optimized import OptimizedModel, optimize_model
from epsbench.runtime.selection import BACKENDS, BackendSelector, get_reduced_dtype

# At this micro-batch size, the batch sizes cover padding and several graphs per call, but need only one compilation.
_MICRO_BATCH_SIZE = 512
_BATCH_SIZES = (1, 7, 50, 64)
_NETWORKS = {"ReLU": False, "pre-activation SiLU": True}


def check_backends(device: torch.device, backend: BackendOption) -> Iterator[DoctorResult]:
    width, image_size = (256, 64) if device.type == "cuda" else (16, 16)
    reduced_dtype = get_reduced_dtype(device, (3, image_size, image_size))
    dtypes = [reduced_dtype, torch.float32] if reduced_dtype else [torch.float32]
    implementations = [Implementation(ReferenceBackend.name, torch.float32)]
    for name in BACKENDS:
        if name == ReferenceBackend.name or backend not in ("auto", name):
            continue
        if reason := _find_skip_reason(name, device, backend):
            yield DoctorResult(name, "skipped", reason)
        elif name == CompileBackend.name and backend == "auto":
            implementations.append(Implementation(name, dtypes[0]))
            yield DoctorResult(f"{name}, float32", "skipped", f"to save time; check it with --backend {name}")
        else:
            implementations += [Implementation(name, dtype) for dtype in dtypes]
    for network_name, uses_preactivation in _NETWORKS.items():
        with fork_seeded_rng("doctor", network_name):
            images = make_images(max(_BATCH_SIZES), image_size, device)
            network = build_network(width, uses_preactivation, images)
        model = optimize_model(network, images[:4], _MICRO_BATCH_SIZE, backend="reference")
        reference_rate = None
        for implementation in implementations:
            dtype_name = str(implementation.dtype).removeprefix("torch.")
            check = partial(_check_implementation, implementation, model, images, reference_rate)
            result = run_check(f"{implementation.backend_name}, {dtype_name}, {network_name}", check)
            if implementation.backend_name == ReferenceBackend.name:
                reference_rate = result.images_per_second
            yield result


def _find_skip_reason(name: str, device: torch.device, backend: BackendOption) -> str | None:
    try:
        BACKENDS[name].check_device(device)
    except BackendNotApplicableError as error:
        return str(error)
    if name == CompileBackend.name and backend == "auto" and not devices.is_gpu(device):
        return f"`auto` never compiles on a CPU; check it with --backend {name}"
    return None


def _check_implementation(
    implementation: Implementation, model: OptimizedModel, images: Tensor, reference_rate: float | None
) -> tuple[float, float | None]:
    """Return the input gradients per second of `implementation` and its speedup, or raise if it disagrees."""
    function = BackendSelector(model.reference_model, images[:4], model.state).build_function(implementation)
    candidate = replace(model, function=function)
    labels = torch.randint(CLASS_COUNT, (len(images),), device=images.device)
    targets = (labels[:, None] + torch.arange(1, 4, device=images.device)) % CLASS_COUNT
    for batch_size in _BATCH_SIZES:
        # Taking the last rows puts other images in the rows that an earlier call has filled.
        batch = images[-batch_size:], labels[-batch_size:], targets[-batch_size:]
        actual, expected = (_call_each_method(view, *batch) for view in (candidate, model.reference))
        for method_name in expected:
            try:
                compare_outputs(actual[method_name], expected[method_name], implementation.dtype)
            except DisagreementError as error:
                raise DisagreementError(f"in {method_name} with {batch_size=}, {error}") from None
    compute_gradient = partial(candidate.gradient, images, compute_targeted_margin, labels, targets[:, 0])
    rate = len(images) / devices.measure_seconds(compute_gradient, images.device, repeat_count=10)
    return rate, rate / reference_rate if reference_rate else None


def _call_each_method(
    model: OptimizedModel, images: Tensor, labels: Tensor, targets: Tensor
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the logits and gradients from each way of calling `model`. A plain call has no gradient of its own."""
    logits, gradient = model.gradient(images, compute_targeted_margin, labels, targets[:, 0])
    with torch.no_grad():
        plain_logits = model(images)
    return {
        "gradient": (logits, gradient),
        "__call__": (plain_logits, gradient),
        "gradients": model.gradients(images, compute_targeted_margin, labels, targets),
    }
