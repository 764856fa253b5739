"""The pixels, labels and assertions that the data tests have in common."""

import numpy as np
import torch

from epsbench.data.factory import open_dataset
from epsbench.data.image_folder import DecodeOptions

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 6, 9), dtype=np.uint8)
LABELS = np.arange(12) // 4
CHANNELS_LAST_PIXELS = PIXELS.transpose(0, 2, 3, 1)


def open_test_dataset(path, **decode_options):
    return open_dataset(str(path), None, DecodeOptions(**decode_options))


def assert_split_equals(split, expected_pixels, expected_labels=LABELS):
    batch = split.load_batch()
    torch.testing.assert_close(batch.images, torch.tensor(expected_pixels.copy()) / 255, atol=1e-7, rtol=0)
    assert batch.labels.tolist() == list(expected_labels)
