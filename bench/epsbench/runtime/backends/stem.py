"""A faster input gradient for a strided first convolution (the stem) on a CPU.

torch's kernel is tuned for many input channels. With three, it takes a fifth of a small network's backward pass. This
module computes the same sums as one matrix product followed by an overlap-add.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def optimize_stem_backward(model: nn.Module) -> None:
    """Patch, in place, each 3×3 convolution of `model` on the CPU that has stride 2 and at most 4 input channels."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.weight.is_cpu and layer.in_channels <= 4:
            geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
            if geometry == ((3, 3), (2, 2), (1, 1), (1, 1), 1, "zeros"):
                layer.forward = partial(_run_stem, layer)  # type: ignore[method-assign]


def _run_stem(layer: nn.Conv2d, images: Tensor) -> Tensor:
    if not images.requires_grad or images.shape[-2] % 2 or images.shape[-1] % 2:
        return nn.Conv2d.forward(layer, images)
    return _StemInputGradient.apply(nn.Conv2d.forward(layer, images.detach()), images, layer.weight.detach())


class _StemInputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, images: Tensor, weight: Tensor) -> Tensor:
        ctx.mark_dirty(output)
        ctx.weight, ctx.dtype = weight, images.dtype
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, None]:
        (grad_output,) = grad_outputs
        image_count, out_channels, height, width = grad_output.shape
        kernel = ctx.weight.to(grad_output.dtype).permute(2, 3, 1, 0).reshape(-1, out_channels)
        taps = kernel @ grad_output.permute(0, 2, 3, 1).reshape(-1, out_channels).T
        # The dimensions become (kernel row, kernel column, image, input channel, output row, output column).
        taps = taps.view(3, 3, -1, image_count, height, width).transpose(2, 3)
        # Kernel tap a of output i reads pixel 2i − 1 + a, so tap 0 of output i overlaps tap 2 of output i − 1.
        taps[:, 2, ..., :-1].add_(taps[:, 0, ..., 1:])
        taps[2, 1:, ..., :-1, :].add_(taps[0, 1:, ..., 1:, :])
        grad_images = grad_output.new_empty((image_count, taps.shape[3], 2 * height, 2 * width), dtype=ctx.dtype)
        for row, column in (0, 0), (0, 1), (1, 0), (1, 1):
            grad_images[..., row::2, column::2] = taps[row + 1, column + 1]
        return grad_output, grad_images, None
