"""Extracts the class scores from a model's output."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epsbench.core.errors import InputError


def extract_scores(output: Any, image_count: int, class_count: int | None) -> Tensor:
    """Return the scores in `output` as a matrix with one row for each image. It has one column for a binary model.

    If `output` holds several matrices, such as logits and features, select the narrowest that has at least
    `class_count` columns.
    """
    output = torch.from_numpy(output) if isinstance(output, np.ndarray) else output
    scores = output if isinstance(output, Tensor) else _find_scores(output, image_count, class_count)
    if scores.ndim == 1:
        scores = scores[:, None]
    elif scores.ndim > 2 and scores.shape[2:].numel() == 1:
        scores = scores.flatten(1)
    if scores.ndim != 2 or len(scores) != image_count or not scores.is_floating_point():
        raise InputError(
            f"the model returns dtype={scores.dtype} and shape={tuple(scores.shape)} for {image_count} images; "
            "expected one row of floating-point scores per image"
        )
    return scores.float()


def _find_scores(output: Any, image_count: int, class_count: int | None) -> Tensor:
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if isinstance(getattr(output, "logits", None), Tensor):
        return output.logits
    values = list(output.values()) if isinstance(output, Mapping) else output
    if not isinstance(values, tuple | list):
        values = []
    # A tensor that the model returns twice counts once.
    tensors = list(
        {id(value): value for value in values if isinstance(value, Tensor) and value.is_floating_point()}.values()
    )
    matrices = [tensor for tensor in tensors if tensor.ndim == 2 and len(tensor) == image_count] or tensors
    if len(matrices) > 1 and class_count:
        widths = [matrix.shape[-1] if matrix.ndim == 2 else 0 for matrix in matrices]
        valid_widths = [width for width in widths if width >= class_count or (width == 1 and class_count == 2)]
        matrices = [
            matrix for matrix, width in zip(matrices, widths, strict=True) if width == min(valid_widths, default=-1)
        ]
    if len(matrices) == 1:
        return matrices[0]
    shapes = f" of shapes {', '.join(str(tuple(tensor.shape)) for tensor in tensors)}" if tensors else ""
    raise InputError(
        f"the model returns a {type(output).__name__}{shapes}, in which the logits cannot be told apart. "
        "Wrap the model to return only the logits, or a dict with the key 'logits'"
    )
