"""Random crops and horizontal flips, as maps of pixel indices that one gather applies to a whole batch."""

import torch
from torch import Tensor

from epsbench.core.recipe import Recipe


class RandomCrop:
    """Represents each crop and flip as a map from output pixels to flat source pixel indices.

    A flat index is the sum of a row offset and a column offset. Both are precomputed for every crop position.
    """

    def __init__(self, recipe: Recipe, shape: tuple[int, int, int], device: torch.device) -> None:
        _, height, width = shape
        self.padding_index = height * width

        def make_offset_table(size: int, stride: int) -> Tensor:
            coordinates = torch.arange(-recipe.crop, size + recipe.crop, device=device)
            if recipe.padding == "reflect":
                offsets = (size - 1 - (size - 1 - coordinates.abs()).abs()) * stride
            else:
                is_padding = (coordinates < 0) | (coordinates >= size)
                offsets = torch.where(is_padding, self.padding_index, coordinates * stride)
            return offsets.unfold(0, size, 1)

        self.row_offsets, self.column_offsets = make_offset_table(height, width), make_offset_table(width, 1)
        if recipe.flip:
            self.column_offsets = torch.cat([self.column_offsets, self.column_offsets.flip(1)])

    def draw_pixel_indices(self, image_count: int) -> Tensor:
        row_offsets, column_offsets = (
            table[torch.randint(len(table), (image_count,), device=table.device)]
            for table in (self.row_offsets, self.column_offsets)
        )
        return (row_offsets[:, :, None] + column_offsets[:, None, :]).clamp_max_(self.padding_index).flatten(1)
