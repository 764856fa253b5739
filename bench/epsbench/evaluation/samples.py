"""Thumbnails of adversarial examples, stored in the record so that reports need no other input."""

import base64
import io
import math

import torch
from PIL import Image
from torch import Tensor

SAMPLE_COUNT = 3
_MAX_THUMBNAIL_SIZE = 64


def encode_sample_images(images: Tensor, examples: Tensor) -> list[str]:
    """Return a base64 PNG for each of the first images, which are the same for every model.

    Each PNG shows, from left to right, the clean image, the perturbation rescaled around 0.5, and the example.
    """
    stride = math.ceil(max(images.shape[2:]) / _MAX_THUMBNAIL_SIZE)
    encoded_images = []
    for image, example in zip(images[:SAMPLE_COUNT], examples, strict=False):
        perturbation = example - image
        panels = image, 0.5 + perturbation / (2 * perturbation.abs().max().clamp_min(1e-12)), example
        composite = torch.cat([panel[:, ::stride, ::stride] for panel in panels], dim=2)
        pixels = (composite * 255).round().byte().permute(1, 2, 0).cpu().numpy()
        buffer = io.BytesIO()
        Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).save(buffer, "PNG")
        encoded_images.append(base64.b64encode(buffer.getvalue()).decode())
    return encoded_images
