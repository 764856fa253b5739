"""Checks that a training step that is replayed as a CUDA graph makes the same updates as an eager one."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from epsbench.core.defense import Defense, Setup
from epsbench.core.manifests import get_defense_manifest
from epsbench.core.recipe import OPTIMIZER_NAMES, Recipe
from epsbench.core.registry import Plugins
from epsbench.core.seeding import fork_seeded_rng
from epsbench.core.threats import Threat
from epsbench.core.user_code.locations import is_built_in
from epsbench.doctor.networks import CLASS_COUNT, make_images
from epsbench.doctor.results import DoctorResult, run_check
from epsbench.models.architectures import build_model
from epsbench.runtime import devices
from epsbench.runtime.agreement import DisagreementError
from epsbench.runtime.precision import use_deterministic_cudnn
from epsbench.training.graphed_step import WARM_UP_STEP_COUNT, GraphedTrainStep
from epsbench.training.step import TrainStep

_RECIPE = Recipe(arch="small-cnn", epochs=1, batch_size=32, lr=0.02, crop=2, validation=0)
_IMAGE_SIZE = 16
_BATCH_COUNT = 16  # The length of the learning-rate schedule, which the compared and the timed steps stay within.
_COMPARED_STEP_COUNT = 2
# A tensor's error may be this fraction of its change over the compared steps, plus float32 rounding.
_UPDATE_TOLERANCE, _ROUNDING_TOLERANCE = 1e-3, 1e-6


def check_captured_training(device: torch.device) -> Iterator[DoctorResult]:
    if not devices.is_gpu(device):
        yield DoctorResult("captured training step", "skipped", f"it needs a CUDA device, but device={device}")
        return
    defenses = Plugins().defenses
    for name in defenses.list_names():
        if is_built_in(defenses[name]):
            check = partial(compare_captured_step, defenses[name].parse({}), device)
            yield run_check(f"captured training step, {name}", check)
    natural_defense = defenses[get_defense_manifest().natural_defense].parse({})
    for optimizer_name in [name for name in OPTIMIZER_NAMES if name != _RECIPE.optimizer]:
        check = partial(compare_captured_step, natural_defense, device, optimizer_name)
        yield run_check(f"captured training step, {optimizer_name}", check)


def compare_captured_step(defense: Defense, device: torch.device, optimizer_name: str = "sgd") -> tuple[float, float]:
    """Return the images per second of a captured step of `defense`, and its speedup over an eager step.

    Both run two steps from the same state, with the same batches and random draws. Raise DisagreementError unless the
    weights, the optimizer's and the objective's state, the metrics and the pass counts then agree.
    """
    shape, image_count = (3, _IMAGE_SIZE, _IMAGE_SIZE), _BATCH_COUNT * _RECIPE.batch_size
    setup = Setup(Threat.parse({"eps": "8/255"}), image_count, shape, CLASS_COUNT, _RECIPE.batch_size, _RECIPE.epochs)
    indices = torch.arange(image_count, device=device)
    tensors = make_images(image_count, _IMAGE_SIZE, device), indices % CLASS_COUNT, indices
    batches = list(zip(*(tensor.split(_RECIPE.batch_size) for tensor in tensors), strict=True))
    recipe = _RECIPE.apply_settings({"optimizer": optimizer_name})
    captured, eager = (
        TrainStep(build_model(_RECIPE.arch, shape, CLASS_COUNT), defense, recipe, setup, device) for _ in range(2)
    )
    graphed_step = GraphedTrainStep(captured)

    def run_compared_steps(train_step: TrainStep, run_step: Callable[..., None]) -> dict[str, Tensor]:
        passes = train_step.network.passes
        passes.forward_count = passes.backward_count = 0
        for total in train_step.metric_totals.values():
            total.zero_()
        # The later step repeats the earlier one's examples in another order, and so reads their updated state.
        with fork_seeded_rng("compared steps"):
            for step_index in range(_COMPARED_STEP_COUNT):
                run_step(*(tensor.roll(step_index, dims=0) for tensor in batches[0]))
        pass_counts = torch.tensor([passes.forward_count, passes.backward_count])
        return _flatten_tensors({**train_step.state_dict(), "metrics": train_step.metric_totals, "passes": pass_counts})

    with torch.enable_grad(), use_deterministic_cudnn():
        for train_step in (captured, eager):
            train_step.objective.start_epoch(0)
        for batch in batches[:WARM_UP_STEP_COUNT]:
            graphed_step(*batch)
        initial_state = _flatten_tensors(captured.state_dict())
        eager.load_state_dict(copy.deepcopy(captured.state_dict()))
        actual_state = run_compared_steps(captured, graphed_step)
        if graphed_step.capture_error:
            raise DisagreementError(f"the step cannot be captured: {graphed_step.capture_error}")
        _compare_states(actual_state, run_compared_steps(eager, eager), initial_state)
        graphed_seconds, eager_seconds = (
            devices.measure_seconds(partial(run_step, *batches[-1]), device, repeat_count=3)
            for run_step in (graphed_step, eager)
        )
    return _RECIPE.batch_size / graphed_seconds, eager_seconds / graphed_seconds


def _flatten_tensors(state: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """Return a float64 copy of each tensor in the nested `state`, by its dotted path."""
    tensors = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = value.detach().to("cpu", torch.float64, copy=True)
        elif isinstance(value, Mapping):
            tensors |= _flatten_tensors(value, f"{prefix}{key}.")
    return tensors


def _compare_states(actual: dict[str, Tensor], expected: dict[str, Tensor], initial: dict[str, Tensor]) -> None:
    for name, tensor in expected.items():
        error_norm, update_norm = (actual[name] - tensor).norm(), (tensor - initial.get(name, 0)).norm()
        if not error_norm <= _UPDATE_TOLERANCE * update_norm + _ROUNDING_TOLERANCE * tensor.norm():
            raise DisagreementError(
                f"{name} has error {error_norm:.3g}, above {_UPDATE_TOLERANCE} of its update's norm {update_norm:.3g}"
            )
