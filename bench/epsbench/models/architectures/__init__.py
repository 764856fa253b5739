"""The built-in architectures, for any image shape and class count.

Stored fingerprints hash the class name and the plain attributes of every `nn.Module` in this package (see
`loading.fingerprints`), such as `Block`, `PreActBlock`, `GlobalAverage`, `FlattenPixels`, `Normalized` and
`Block.depth`. Do not rename, add or remove any of them. Keep the order in which layers are constructed too, because
it determines the initial weights for a given seed.
"""

from epsbench.models.architectures.networks import ARCHITECTURES, build_model, get_model_builder, small_cnn
from epsbench.models.architectures.preprocessing import Normalized

__all__ = ["ARCHITECTURES", "Normalized", "build_model", "get_model_builder", "small_cnn"]
