"""The roles that an attack can declare, and what each role asks of the harness."""

from dataclasses import dataclass
from typing import Literal

Role = Literal[
    "clean", "white-box", "black-box", "transfer", "replay", "sweep", "targeted", "corruption", "certificate"
]


@dataclass(frozen=True, kw_only=True)
class RoleTraits:
    perturbs_images: bool = True
    """False for the clean evaluation, whose record stores the labels and the notes about the model."""
    is_white_box: bool = False
    """Whether the attack follows the evaluated model's gradients at one radius, so its failures are checked."""
    is_black_box: bool = False
    """Whether the attack uses only the model's outputs, and so should not outperform a white-box attack."""
    is_transferred: bool = False
    """Whether examples are generated on each model of a run and scored on all the others."""
    has_many_radii: bool = False
    """Whether accuracy is reported at each of `Attack.get_radii`."""
    reads_examples: bool = False
    """Whether the examples come from a file, which `Attack.check_images` validates before any job runs."""
    stores_sample_images: bool = False
    """Whether the record stores a sample of the examples for the report."""

    has_targets: bool = False
    """Whether the proposal names a target class for each image, and the record has the rate of success."""
    is_corruption: bool = False
    """Whether the images are corrupted copies, so that the result does not depend on the threat."""
    is_certificate: bool = False
    """Whether the accuracy is a lower bound for the smoothed model."""

    @property
    def is_upper_bound(self) -> bool:
        """Whether each failure is a misclassified point of the ball. Only such results enter the worst case."""
        return not (self.is_corruption or self.is_certificate)

    @property
    def has_one_accuracy(self) -> bool:
        """Whether the result is one upper bound per model, and so a column of the accuracy table."""
        return self.is_upper_bound and not (self.has_many_radii or self.is_transferred)

    @property
    def can_save_examples(self) -> bool:
        """Whether `--save-examples` applies: there is one example for each image, within the threat's radius."""
        return self.perturbs_images and self.is_upper_bound and not self.has_many_radii


ROLE_TRAITS: dict[Role, RoleTraits] = {
    "clean": RoleTraits(perturbs_images=False),
    "white-box": RoleTraits(is_white_box=True, stores_sample_images=True),
    "black-box": RoleTraits(is_black_box=True, stores_sample_images=True),
    "transfer": RoleTraits(is_transferred=True),
    "replay": RoleTraits(reads_examples=True),
    "sweep": RoleTraits(has_many_radii=True),
    "targeted": RoleTraits(has_targets=True, stores_sample_images=True),
    "corruption": RoleTraits(is_corruption=True),
    "certificate": RoleTraits(is_certificate=True),
}
