"""Threat models: a norm ball around each image, intersected with [0, 1].

This package uses only tensor methods, so that reports can read a threat without importing torch.
"""

from epsbench.core.threats.norm_ball import broadcast_per_image
from epsbench.core.threats.radius import Radius, format_radius
from epsbench.core.threats.threat import ALL_NORMS, DENSE_NORMS, Norm, Threat

__all__ = ["ALL_NORMS", "DENSE_NORMS", "Norm", "Radius", "Threat", "broadcast_per_image", "format_radius"]
