"""The built-in data sets, each with its default recipe and radii."""

from dataclasses import dataclass

from epsbench.core.recipe import Recipe


@dataclass(frozen=True)
class DatasetDefaults:
    """The defaults of one data set. `linf`, `l2`, `l1` and `l0` are the default eps for those norms."""

    description: str
    recipe: Recipe
    linf: str
    l2: str
    l1: str = "12"
    l0: str = "20"


_SMALL_CNN_RECIPE = Recipe(arch="small-cnn", epochs=10, lr=0.1, crop=0, flip=False)
_DIGITS_RECIPE = Recipe(arch="small-cnn", epochs=20, batch_size=64, lr=0.05, crop=0, flip=False, validation=0)

HUB_PREFIX = "hf:"
BUILTIN_DATASETS = {
    "digits": DatasetDefaults("scikit-learn's 8×8 digits; needs no download", _DIGITS_RECIPE, "0.1", "0.5", "1.5", "2"),
    "cifar10": DatasetDefaults("CIFAR-10", Recipe(), "8/255", "0.5"),
    "cifar100": DatasetDefaults("CIFAR-100", Recipe(), "8/255", "0.5"),
    "mnist": DatasetDefaults("MNIST", _SMALL_CNN_RECIPE, "0.3", "2", "10", "12"),
    "fashion-mnist": DatasetDefaults("Fashion-MNIST", _SMALL_CNN_RECIPE, "0.1", "1", "10", "12"),
    "svhn": DatasetDefaults("Street View House Numbers", Recipe(lr=0.05, crop=0, flip=False), "8/255", "0.5"),
}

# Crop and flip augmentation is off, since it may not preserve the labels of a user's images.
CUSTOM_DATASET_DEFAULTS = DatasetDefaults("an image folder or an .npz", _SMALL_CNN_RECIPE, "8/255", "0.5")
