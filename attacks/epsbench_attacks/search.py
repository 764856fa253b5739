"""The loop that all iterative gradient attacks run on.

A step is a pure function of tensors with fixed shapes, and never synchronizes with the host. The host reads the
device only every few steps, to remove the rows that have succeeded, and at the end, to verify them in float32.
Index arithmetic on the host uses NumPy.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from epsbench.core.attack import Target, margin_loss
from epsbench.core.threats import broadcast_per_image

type Rows = dict[str, Tensor]
"""Tensors with one row for each trajectory of a search."""

_FIRST_COMPACTION_STEP = 4
_COMPACTION_INTERVAL = 8
_MICRO_BATCHES_PER_POOL = 8


@dataclass(frozen=True, kw_only=True)
class Search(ABC):
    """`row_count` independent trajectories of `step_count` gradient steps.

    A state has the keys `points`, where the model is evaluated next, `labels`, and any others that the steps need.
    """

    row_count: int
    step_count: int
    first_feasible_step: int = 0
    """The points of earlier steps may lie outside the threat's ball, so they are never candidates."""

    loss_keys: ClassVar[tuple[str, ...]] = ("labels",)
    """The entries of the state that `compute_loss` takes after the logits."""

    @abstractmethod
    def create_state(self, rows: np.ndarray) -> Rows:
        """Return the initial state of `rows`. It must not depend on which other rows are created with them."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, *arguments: Tensor) -> Tensor:
        """Return the value that each row maximizes."""

    @abstractmethod
    def take_step(self, state: Rows, gradient: Tensor, step: int) -> Rows:
        """Return the entries of `state` that change in step `step`. `gradient` may be overwritten."""


class SearchResult(NamedTuple):
    """The result of some rows of a search. Only `points` is on the model's device."""

    rows: np.ndarray
    points: Tensor
    """Each row's first clearly misclassified point, or else its point with the highest margin."""
    margins: np.ndarray
    """The highest incorrect logit minus the true-class logit, at `points`."""
    losses: np.ndarray
    """An upper bound on each row's highest loss, which allows for the rounding error of the model."""
    steps: np.ndarray
    """The number of steps that led to `points`."""
    is_adversarial: np.ndarray
    """Whether the reference model misclassifies `points`."""


def run_search(model: Target, search: Search) -> Iterator[SearchResult]:
    """Run `search` with early stopping, and yield the results of one bounded pool of rows at a time."""
    pool_size = _MICRO_BATCHES_PER_POOL * model.batch_size
    for start in range(0, search.row_count, pool_size):
        result, is_rejected = _run_pool(model, search, np.arange(start, min(start + pool_size, search.row_count)))
        yield result
        if is_rejected.any():  # Rounding stopped these rows early. The later result replaces the earlier one.
            yield _run_pool(model.reference, search, result.rows[is_rejected])[0]


def compute_last_iterates(model: Target, search: Search) -> Tensor:
    """Run `search` without early stopping, and return each row's last point."""
    last_points = []
    for start in range(0, search.row_count, model.batch_size):
        state = search.create_state(np.arange(start, min(start + model.batch_size, search.row_count)))
        for step in range(search.step_count):
            arguments = [state[key] for key in search.loss_keys]
            _, gradient = model.gradient(state["points"], search.compute_loss, *arguments)
            state |= search.take_step(state, gradient, step)
        last_points.append(state["points"])
    return torch.cat(last_points)


def get_rounding_tolerance(model: Target) -> float:
    """Return a bound on the rounding error of a margin of `model`, as a fraction of the largest absolute logit."""
    if model.float32 is model:
        return 1e-4
    return 1 / 512 if model.exact is model else 1 / 64  # float16 on CUDA, or bfloat16 on a CPU.


def copy_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`, without waiting for the device."""
    return torch.from_numpy(values).to(device, non_blocking=True)


def _run_pool(model: Target, search: Search, rows: np.ndarray) -> tuple[SearchResult, np.ndarray]:
    """Return the result of `rows`, and a mask of those that stopped at a point that the reference model rejects."""
    state = search.create_state(rows)
    labels, device = state["labels"], state["labels"].device
    record = _create_record(state["points"])
    final_record = {key: value.clone() for key, value in record.items()}
    active = np.arange(len(rows))
    stops = range(max(_FIRST_COMPACTION_STEP, search.first_feasible_step + 2), search.step_count, _COMPACTION_INTERVAL)
    for start, stop in zip([0, *stops], [*stops, search.step_count + 1], strict=True):
        # Each micro-batch takes all of these steps at once, which keeps its tensors in the CPU's cache.
        chunks = zip(_split_rows(state, model.batch_size), _split_rows(record, model.batch_size), strict=True)
        states, records = zip(*(_run_steps(model, search, *chunk, range(start, stop)) for chunk in chunks), strict=True)
        record, active_rows = _concatenate_rows(records), copy_to_device(active, device)
        for key, value in record.items():
            final_record[key].index_copy_(0, active_rows, value)
        if stop > search.step_count:
            break
        kept = np.flatnonzero(~record["is_stopped"].cpu().numpy())
        if not len(kept):
            break
        active, kept_rows = active[kept], copy_to_device(kept, device)
        state, record = _select_rows(_concatenate_rows(states), kept_rows), _select_rows(record, kept_rows)

    points = final_record.pop("points")
    host = dict(
        zip(final_record, torch.stack([each.float() for each in final_record.values()]).cpu().numpy(), strict=True)
    )
    is_adversarial = host["is_candidate"] > 0
    if is_adversarial.any():
        candidates = copy_to_device(np.flatnonzero(is_adversarial), device)
        is_adversarial[is_adversarial] = ~model.check_correct(points[candidates], labels[candidates]).cpu().numpy()
    result = SearchResult(rows, points, host["margins"], host["losses"], host["steps"].astype(int), is_adversarial)
    return result, (host["is_stopped"] > 0) & ~is_adversarial


def _run_steps(model: Target, search: Search, state: Rows, record: Rows, steps: range) -> tuple[Rows, Rows]:
    """Return `state` and `record` after `steps`. The step with index `search.step_count` only evaluates the model."""
    tolerance = get_rounding_tolerance(model)
    for step in steps:
        points, arguments = state["points"], [state[key] for key in search.loss_keys]
        if step < search.step_count:
            logits, gradient = model.gradient(points, search.compute_loss, *arguments)
            state = state | search.take_step(state, gradient, step)
        else:
            logits = model(points)
        if step >= search.first_feasible_step:
            losses = search.compute_loss(logits, *arguments)
            record = _update_record(record, points, state["labels"], logits, losses, tolerance, step)
    return state, record


def _create_record(points: Tensor) -> Rows:
    """Return the record of rows that have not been evaluated. `SearchResult` describes most of its entries."""
    minimum = points.new_full((len(points),), -torch.inf)
    is_set = torch.zeros_like(minimum, dtype=torch.bool)
    steps = torch.zeros_like(minimum)
    scores = {"margins": minimum, "losses": minimum, "steps": steps}
    return {"points": points, **scores, "is_candidate": is_set, "is_stopped": is_set}


def _update_record(
    record: Rows, points: Tensor, labels: Tensor, logits: Tensor, losses: Tensor, tolerance: float, step: int
) -> Rows:
    """Return `record` after an evaluation at `points`. A row stops once its margin exceeds the rounding error."""
    error = logits.nan_to_num(0, 0, 0).abs().amax(dim=1) * tolerance
    margins = margin_loss(logits, labels).nan_to_num(torch.inf)  # NaN logits count as a misclassification.
    is_better = (margins > record["margins"]) & ~record["is_stopped"]
    return {
        "points": points.where(broadcast_per_image(is_better), record["points"]),
        "margins": margins.where(is_better, record["margins"]),
        "losses": record["losses"].fmax(losses + error),
        "steps": record["steps"].masked_fill(is_better, step),
        "is_candidate": record["is_candidate"] | (margins >= -error),
        "is_stopped": record["is_stopped"] | (margins > error),
    }


def _split_rows(rows: Rows, size: int) -> list[Rows]:
    chunks = zip(*(value.split(size) for value in rows.values()), strict=True)
    return [dict(zip(rows, values, strict=True)) for values in chunks]


def _concatenate_rows(parts: tuple[Rows, ...]) -> Rows:
    return parts[0] if len(parts) == 1 else {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def _select_rows(rows: Rows, indices: Tensor) -> Rows:
    return {key: value.index_select(0, indices) for key, value in rows.items()}
