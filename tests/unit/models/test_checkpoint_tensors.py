"""Loading applies a checkpoint's stored normalizer, and never drops a tensor silently or runs pickled code."""

import collections
import datetime
import enum
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from model_support import NETWORK_WEIGHTS, STORED_WEIGHTS, list_robust_indices
from torch import nn

from epsbench import InputError
from epsbench.core.torch_files import read_torch_file
from support import DIGITS_WEIGHTS, add_prefix, get_usage_error, run_quietly, write_file

SCALED_WEIGHTS = {name: tensor * 1.5 if tensor.ndim > 1 else tensor for name, tensor in NETWORK_WEIGHTS.items()}
MEAN, STD = STORED_WEIGHTS["mean"], STORED_WEIGHTS["std"]


@pytest.fixture
def expected_indices():
    return list_robust_indices(weights=DIGITS_WEIGHTS)


def make_sequential_checkpoint(state, mean=MEAN):
    return {"0.mean": mean, "0.std": STD} | add_prefix("1.", state)


def make_madrylab_checkpoint(state):
    normalizer = {"new_mean": MEAN[0], "new_std": STD[0]}
    parts = {"normalizer.": normalizer, "model.": state, "attacker.normalize.": normalizer, "attacker.model.": state}
    return {"model": {f"module.{prefix}{name}": part[name] for prefix, part in parts.items() for name in part}}


NORMALIZED_CHECKPOINTS = {
    "sequential": (make_sequential_checkpoint(NETWORK_WEIGHTS), None),
    "madrylab": (make_madrylab_checkpoint(NETWORK_WEIGHTS), None),
    "mu and sigma": (NETWORK_WEIGHTS | {"mu": MEAN, "sigma": STD}, None),
    "pixel units": (
        add_prefix("backbone.", NETWORK_WEIGHTS) | {"pixel_mean": 255 * MEAN, "pixel_std": 255 * STD},
        None,
    ),
    "beside the state dict": ({"state_dict": NETWORK_WEIGHTS, "mean": [MEAN.item()], "std": [STD.item()]}, None),
    "numpy arrays": ({"net": NETWORK_WEIGHTS, "normalization": {"mean": MEAN.numpy(), "std": STD.numpy()}}, None),
    "nested with a key": (
        {
            "ema": make_sequential_checkpoint(SCALED_WEIGHTS, MEAN + 0.2),
            "model": make_sequential_checkpoint(NETWORK_WEIGHTS),
        },
        "model",
    ),
    "flat with a key": (
        add_prefix("model.", make_sequential_checkpoint(SCALED_WEIGHTS, MEAN + 0.2))
        | add_prefix("ema.", make_sequential_checkpoint(NETWORK_WEIGHTS)),
        "ema",
    ),
    "shared by two sets": (
        add_prefix("model.", SCALED_WEIGHTS)
        | add_prefix("ema.", NETWORK_WEIGHTS)
        | {"normalize.mean": MEAN, "normalize.std": STD},
        "ema",
    ),
}


@pytest.mark.parametrize("form", NORMALIZED_CHECKPOINTS)
def test_stored_normalizer_is_applied(form, expected_indices):
    checkpoint, key = NORMALIZED_CHECKPOINTS[form]
    torch.save(checkpoint, "model.pt")
    assert list_robust_indices(weights="model.pt", weights_key=key) == expected_indices


@pytest.mark.parametrize(
    "statistics",
    [{"results": {"mean": torch.tensor([0.9]), "std": [0.01]}}, {"mean": torch.tensor(0.9), "std": torch.tensor(0.01)}],
)
def test_metric_mean_and_std_are_not_used_as_normalizer(statistics, expected_indices):
    torch.save({"state_dict": NETWORK_WEIGHTS} | statistics, "model.pt")
    assert list_robust_indices(weights="model.pt", mean=0.305, std=0.376) == expected_indices


def test_mean_and_std_options_must_match_stored_normalizer(expected_indices):
    torch.save(make_madrylab_checkpoint(NETWORK_WEIGHTS), "model.pt")
    assert list_robust_indices(weights="model.pt", mean=0.305, std=0.376) == expected_indices
    assert "mean 0.305 and std 0.376" in get_usage_error("run", "--weights", "model.pt", "--mean", 0.5, "--std", 0.5)


def test_normalizer_in_both_checkpoint_and_code_is_applied_once(expected_indices):
    source = """
        from torch import nn
        from epsbench.models.architectures import small_cnn
        class Network(nn.Sequential):
            def forward(self, images):
                return super().forward((images - 0.305) / 0.376)
        def build():
            return Network(*small_cnn((1, 8, 8), 10))
    """
    torch.save(NETWORK_WEIGHTS | {"mean": MEAN, "std": STD}, "model.pt")
    assert list_robust_indices(model=f"{write_file('net.py', source)}:build", weights="model.pt") == expected_indices


@pytest.mark.parametrize(
    ("checkpoint", "key", "name"),
    [
        (
            add_prefix("model.", NETWORK_WEIGHTS) | add_prefix("ema.", SCALED_WEIGHTS) | {"input.shift": MEAN},
            "model",
            "input.shift",
        ),
        (
            {"model": add_prefix("1.", NETWORK_WEIGHTS) | {"0.weight": torch.ones(8, 8, 3, 3)}, "ema": SCALED_WEIGHTS},
            "model",
            "0.weight",
        ),
        ({"model": NETWORK_WEIGHTS, "preprocessing": {"scale": STD}}, None, "preprocessing.scale"),
        (NETWORK_WEIGHTS | {"temperature": torch.ones(10)}, None, "temperature"),
    ],
)
def test_unexpected_tensor_is_rejected_with_or_without_weights_key(checkpoint, key, name):
    torch.save(checkpoint, "model.pt")
    with pytest.raises(InputError, match=f"unexpected {name}"):
        run_quietly(weights="model.pt", weights_key=key)


@pytest.mark.parametrize(
    ("extra_tensors", "key"),
    [
        ({"criterion.weight": torch.ones(10)}, None),
        ({"loss_fn.pos_weight": torch.ones(10), "val_acc.tp": torch.ones(1)}, None),
        ({"teacher.fc.weight": torch.ones(10, 64)}, "model"),
    ],
)
def test_tensors_outside_model_are_listed_in_warning(extra_tensors, key, expected_indices, caplog):
    torch.save(
        {"state_dict": add_prefix("model.", STORED_WEIGHTS) | extra_tensors, "pytorch-lightning_version": "2.6"},
        "last.ckpt",
    )
    assert list_robust_indices(weights="last.ckpt", weights_key=key) == expected_indices
    assert all(name in caplog.text for name in extra_tensors)


class Configuration:
    def __init__(self):
        self.learning_rate = 0.1

    def __setstate__(self, state):
        Path("code-executed").touch()


class AttributeDictionary(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zipped", [True, False])
def test_checkpoint_with_arbitrary_metadata_loads_without_running_code(is_zipped, protocol, expected_indices):
    metadata = {
        "configuration": Configuration(),
        "hyper_parameters": AttributeDictionary(path=Path("data"), stage=Stage.FIT, date=datetime.date(2020, 1, 1)),
        "history": collections.defaultdict(list, loss=[np.float32(1)]),
        "containers": [
            {1, 2},
            collections.deque([1]),
            collections.Counter("ab"),
            range(3),
            b"\xff",
            torch.device("cpu"),
        ],
        "random_state": np.random.get_state(),
        "criterion": nn.CrossEntropyLoss(torch.ones(10)),
    }
    checkpoint = AttributeDictionary(metadata, state_dict=STORED_WEIGHTS)
    torch.save(checkpoint, "model.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zipped)
    assert list_robust_indices(weights="model.pt") == expected_indices
    assert not Path("code-executed").exists()


def test_checkpoint_with_numpy_1_scalar_loads(expected_indices):
    torch.save({"state_dict": STORED_WEIGHTS, "best": np.float64(1)}, "model.pt", _use_new_zipfile_serialization=False)
    Path("model.pt").write_bytes(Path("model.pt").read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert list_robust_indices(weights="model.pt") == expected_indices


class PickledCall:
    def __init__(self, function, *arguments):
        self.reduction = function, arguments

    def __reduce__(self):
        return self.reduction


@pytest.mark.parametrize(
    "call",
    [
        PickledCall(Path.touch, Path("code-executed")),
        PickledCall(np.save, "code-executed", 1),
        PickledCall(torch.save, 1, "code-executed"),
        PickledCall(pickle.loads, pickle.dumps(PickledCall(Path.touch, Path("code-executed")))),
    ],
)
def test_read_torch_file_never_calls_pickled_functions(call):
    torch.save({"weight": torch.ones(2), "extra": call}, "model.pt")
    assert read_torch_file(Path("model.pt"))["weight"].tolist() == [1, 1]
    assert [path.name for path in Path().iterdir()] == ["model.pt"]


def test_pickled_model_is_rejected_with_its_class_name(robust_model):
    torch.save(robust_model, "model.pt")
    assert "pickled epsbench.models.architectures.preprocessing.Normalized" in get_usage_error(
        "run", "--weights", "model.pt"
    )
