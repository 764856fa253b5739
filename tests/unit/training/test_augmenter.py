"""The augmentations, against their definitions and against torchvision."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms.v2 import functional as transforms

from epsbench.core.batch import gather_pixels
from epsbench.core.recipe import Recipe
from epsbench.training.augmentation import Augmenter, idbh

CPU = torch.device("cpu")


@pytest.mark.parametrize("padding", ["zeros", "reflect"])
def test_augmenter_crops_and_flips_and_restore_is_its_adjoint(padding):
    torch.manual_seed(0)
    images, indices = torch.rand(300, 2, 5, 7, requires_grad=True), torch.arange(300)
    batch = Augmenter(Recipe(crop=2, padding=padding), (2, 5, 7), 300, CPU)(images, indices, indices)
    padded = F.pad(images, (2,) * 4, "constant" if padding == "zeros" else padding)
    crops = torch.stack([padded[..., row : row + 5, column : column + 7] for row in range(5) for column in range(5)])
    matches = (torch.cat([crops, crops.flip(-1)]) == batch.images).flatten(2).all(dim=2)
    assert matches.any(dim=0).all()
    assert matches.any(dim=1).sum() > 45, "nearly all 50 combinations of crop and flip occur"
    gradient = torch.randn_like(images)
    torch.testing.assert_close(batch.restore(gradient), torch.autograd.grad(batch.images, images, gradient)[0])
    assert torch.equal(batch.augment(images), batch.images)


def augment_images(images, labels, names, class_count=4):
    torch.manual_seed(0)
    recipe = Recipe(crop=0, flip=False, augmentation=names)
    return Augmenter(recipe, images.shape[1:], class_count, CPU)(images, labels, torch.arange(len(images)))


@pytest.mark.parametrize("names", ["cutmix", "mixup", "cutmix,mixup"])
def test_soft_label_is_the_exact_share_of_each_class_in_the_image(names):
    labels = torch.arange(400) % 4
    images = F.one_hot(labels).float()[:, :, None, None].expand(-1, -1, 9, 12)
    batch = augment_images(images, labels, names)
    torch.testing.assert_close(batch.labels, batch.images.mean(dim=(2, 3)))
    is_pasted = (batch.images == batch.images.round()).flatten(1).all(dim=1)[batch.labels.amax(dim=1) < 1]
    assert is_pasted.float().mean() == pytest.approx({"cutmix": 1, "mixup": 0}.get(names, 0.5), abs=0.1)
    assert 0.15 < 1 - batch.labels.gather(1, labels[:, None]).mean() < 0.45


def test_cutout_erases_one_box_of_half_the_side_with_a_uniform_center():
    is_erased = augment_images(torch.ones(2000, 1, 16, 16), torch.zeros(2000), "cutout").images[:, 0] == 0
    assert torch.equal(is_erased, is_erased.any(dim=2, keepdim=True) & is_erased.any(dim=1, keepdim=True))
    assert is_erased.sum(dim=(1, 2)).max() == 64
    # On average, the border clips an eighth of each side.
    assert is_erased.float().mean() == pytest.approx((7 / 16) ** 2, abs=0.01)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 9, 12)])
@pytest.mark.parametrize("image_count", [3, 200])
def test_idbh_stays_in_range_and_stored_perturbations_follow_its_geometry(shape, image_count):
    images = torch.randint(1, 256, (image_count, *shape), dtype=torch.uint8)
    batch = augment_images(images, torch.zeros(image_count), "idbh-strong")
    assert batch.images.min() >= 0 and batch.images.max() <= 1
    is_kept = batch.images.amax(dim=1, keepdim=True) > 0
    has_only_geometry = (batch.images == batch.augment(images / 255) * is_kept).flatten(1).all(dim=1)
    assert has_only_geometry.sum() >= max(2, image_count // 4)
    assert image_count < 8 or has_only_geometry.float().mean() < 0.55
    assert (batch.augment(torch.ones_like(batch.images)).bool() & ~is_kept).flatten(1).any(dim=1).float().mean() > 0.6


def test_idbh_operations_match_torchvision():
    images, angle = torch.rand(1, 3, 12, 16), torch.tensor(9.0).deg2rad()
    torch.testing.assert_close(idbh.blur_images(images), transforms.adjust_sharpness(images, 0))
    matrix = torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()])[None]
    assert torch.equal(gather_pixels(images, idbh.map_pixels(matrix, 12, 16)), transforms.rotate(images, 9))
