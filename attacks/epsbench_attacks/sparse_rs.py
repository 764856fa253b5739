"""Sparse-RS (Croce et al., 2022): a black-box random search over sets of k pixels at corners of the color cube.

Each query replaces a share α of the perturbed pixels with others, and is kept if the margin does not fall. α decays on
a fixed schedule. Once a query replaces only one pixel, every second query redraws that pixel's color in place.
"""

import bisect
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from epsbench.core.attack import Attack, Target, margin_loss
from epsbench.core.batch import Batch
from epsbench.core.roles import Role
from epsbench.core.settings import Count, Number
from epsbench.core.threats import Threat
from epsbench_attacks.search import get_rounding_tolerance

_SCHEDULE_FRACTIONS = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
_SCHEDULE_DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)
_COMPACTION_INTERVAL = 16


class SparseRs(Attack):
    """A black-box random search in L0 (Croce et al., 2022), which finds what gradient attacks miss."""

    name = "sparse-rs"
    role: ClassVar[Role] = "black-box"
    norms = ("l0",)
    shard_size = 250
    trusts_gradients = False

    queries: Count = 10_000
    """Number of queries per image."""
    alpha: Annotated[Number, Field(gt=0, le=1)] = 0.8
    """The schedule starts by replacing half of this share of the perturbed pixels in each query."""

    def passes(self) -> int:
        return self.queries

    @torch.no_grad()
    def propose(self, model: Target, batch: Batch, threat: Threat) -> Tensor:
        model, (_, channel_count, height, width) = model.float32, batch.images.shape
        pixel_count, tolerance = min(int(threat.eps), height * width), get_rounding_tolerance(model.float32)
        examples, active = batch.images.clone(), batch
        rows = torch.arange(len(batch), device=examples.device)
        # The first `pixel_count` entries of each row of `order` are the perturbed pixels.
        order = torch.rand(len(batch), height * width, device=examples.device).argsort(dim=1)
        colors = _draw_colors(examples, pixel_count, channel_count)
        best_margins = torch.full_like(examples[:, 0, 0, 0], -torch.inf)
        for query in range(self.queries):
            new_order, new_colors = self._mutate_pixels(order, colors, query)
            logits = model(_paint_pixels(active.images, new_order, new_colors))
            margins = margin_loss(logits, active.labels).nan_to_num(torch.inf)
            is_kept = margins >= best_margins
            order, colors = new_order.where(is_kept[:, None], order), new_colors.where(is_kept[:, None, None], colors)
            best_margins = margins.where(is_kept, best_margins)
            if query % _COMPACTION_INTERVAL == 0 or query == self.queries - 1:
                examples[rows] = _paint_pixels(active.images, order, colors)
                # A stochastic model's margin is a noisy estimate, so its search never stops early.
                is_done = (best_margins > tolerance * logits.abs().amax(dim=1).nan_to_num(0)) & (
                    not model.is_stochastic
                )
                kept = (~is_done).nonzero()[:, 0]
                if not len(kept):
                    break
                active = active[kept]
                rows, order, colors, best_margins = (each[kept] for each in (rows, order, colors, best_margins))
        return examples

    def _mutate_pixels(self, order: Tensor, colors: Tensor, query: int) -> tuple[Tensor, Tensor]:
        """Return copies of `order` and `colors` in which some perturbed pixels have moved and have new colors."""
        channel_count, pixel_count = colors.shape[1:]
        free_count = order.shape[1] - pixel_count
        divisor = _SCHEDULE_DIVISORS[bisect.bisect_left(_SCHEDULE_FRACTIONS, query / self.queries)]
        count = max(1, min(int(self.alpha / divisor * pixel_count), free_count))
        removed = torch.rand(len(order), pixel_count, device=order.device).topk(count).indices
        new_colors = _draw_colors(colors, count, channel_count)
        new_colors = colors.scatter(2, removed[:, None].expand_as(new_colors), new_colors)
        if not free_count or (count == 1 and query % 2):
            return order, new_colors
        # One draw from each of `count` disjoint ranges gives distinct pixels, after a random rotation of the ranges.
        stride = free_count // count
        offsets = torch.randint_like(removed, stride) + stride * torch.arange(count, device=order.device)
        added = pixel_count + (offsets + torch.randint_like(removed[:, :1], free_count)) % free_count
        return order.scatter(1, removed, order.gather(1, added)).scatter_(
            1, added, order.gather(1, removed)
        ), new_colors


def _draw_colors(reference: Tensor, pixel_count: int, channel_count: int) -> Tensor:
    return reference.new_empty(len(reference), channel_count, pixel_count).bernoulli_(0.5)


def _paint_pixels(images: Tensor, order: Tensor, colors: Tensor) -> Tensor:
    positions = order[:, None, : colors.shape[2]].expand_as(colors)
    return images.flatten(2).scatter(2, positions, colors).view(images.shape)
