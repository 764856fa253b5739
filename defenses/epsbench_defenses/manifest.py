"""The metadata that the harness reads about the built-in defenses. This module must not import torch."""

from epsbench.core.manifests import DefenseManifest, SnapshotHistogram, SnapshotImage

# These keys of `Objective.snapshot` are stored in training records. FIRST refers to the first training image.
FIRST_MULTIPLIER_KEY = "v of one image"
FIRST_NORM_KEY = "‖u‖ of one image"
FIRST_CHANGE_KEY = "‖Δu‖₂ of one image"
NORM_HISTOGRAM = SnapshotHistogram(
    title="Histogram of ‖u‖ (images)", x_label="‖u‖", counts_key="histogram of ‖u‖", upper_bound_key="histogram top"
)
FIRST_PERTURBATION = SnapshotImage(
    title="One perturbation of {model}, first channel", values_key="picture of u", width_key="picture width"
)

MANIFEST = DefenseManifest(
    natural_defense="natural",
    snapshot_scalars=(FIRST_MULTIPLIER_KEY, FIRST_NORM_KEY, FIRST_CHANGE_KEY),
    snapshot_histograms=(NORM_HISTOGRAM,),
    snapshot_images=(FIRST_PERTURBATION,),
)
