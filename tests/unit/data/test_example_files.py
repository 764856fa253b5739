"""Files of adversarial examples load as data sets and as input to the `replay` attack."""

import numpy as np
import pytest
import torch

from support import CHECKPOINT_ARGS, get_usage_error, run_json


def test_saved_examples_reproduce_survivors_as_dataset_and_in_replay():
    first = run_json(*CHECKPOINT_ARGS, "--attack", "race", "--eps", 0.15, "--n", 50)
    saved = run_json(*CHECKPOINT_ARGS, "--attack", "race", "--eps", 0.15, "--n", 50, "--save-examples")
    (file,), expected = saved["examples"], first["cells"][1]["survivors"]
    assert run_json(*CHECKPOINT_ARGS, "--dataset", file, "--attack", "clean")["cells"][0]["survivors"] == expected
    replay_args = [*CHECKPOINT_ARGS, "--attack", "replay", "--set", f"replay.file={file}"]
    assert run_json(*replay_args, "--eps", 0.15, "--n", 50)["cells"][1]["survivors"] == expected
    assert "exceeds the budget of L∞ 0.1" in get_usage_error("run", *replay_args, "--eps", 0.1, "--n", 50)
    assert "none for image 50" in get_usage_error("run", *replay_args, "--eps", 0.15)


def test_replay_rescores_changed_example_file(digits):
    replay_args = [*CHECKPOINT_ARGS, "--attack", "replay", "--set", "replay.file=x.npy", "--eps", 0.9, "--n", 30]
    accuracies = []
    for fraction in (0, 0.85):
        np.save("x.npy", digits.images.lerp(1 - digits.images, fraction))
        accuracies.append(run_json(*replay_args)["cells"][1]["accuracy"])
    assert accuracies[0] > 0.9 > 0.3 > accuracies[1]


@pytest.mark.parametrize(
    "make_content",
    [lambda images: {"adv_complete": images}, lambda images: images, lambda images: (images, torch.ones(len(images)))],
)
def test_replay_reads_torch_files(make_content, robust_model, digits):
    examples = digits.images.lerp(1 - digits.images, 0.4)
    torch.save(make_content(examples), "examples.pth")
    is_correct = [robust_model(images).argmax(dim=1) == digits.labels for images in (digits.images, examples)]
    output = run_json(*CHECKPOINT_ARGS, "--attack", "replay", "--set", "replay.file=examples.pth", "--eps", 0.4)
    assert output["cells"][1]["survivors"] == (is_correct[0] & is_correct[1]).nonzero()[:, 0].tolist()


def test_replay_rejects_file_with_several_example_sets_and_lists_them(digits):
    torch.save({"apgd-ce": digits.images, "square": digits.images}, "examples.pth")
    assert "contains apgd-ce, square" in get_usage_error(
        "run", *CHECKPOINT_ARGS, "--attack", "replay", "--set", "replay.file=examples.pth"
    )
