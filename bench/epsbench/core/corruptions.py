"""The corruption types of Hendrycks and Dietterich (2019)."""

ALEXNET_ERRORS = {
    "gaussian_noise": 0.882,
    "shot_noise": 0.888,
    "impulse_noise": 0.917,
    "defocus_blur": 0.822,
    "glass_blur": 0.831,
    "motion_blur": 0.787,
    "zoom_blur": 0.796,
    "snow": 0.868,
    "frost": 0.831,
    "fog": 0.824,
    "brightness": 0.558,
    "contrast": 0.854,
    "elastic_transform": 0.648,
    "pixelate": 0.719,
    "jpeg_compression": 0.607,
}
"""AlexNet's mean error under each scored type, as RobustBench publishes it for its subset of ImageNet-C."""
SCORED_TYPES = tuple(ALEXNET_ERRORS)
UNSCORED_TYPES = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
SEVERITIES = (1, 2, 3, 4, 5)
MEAN_LABEL = "corruptions"
"""The label of the mean over the cells, each of which is one type at one severity."""
