"""The models on which `race` is benchmarked, and the reference AutoAttack's result on each.

The weights and results take hours to compute on a CPU, so both are stored in the cache directory, which a run on a GPU
can populate.
"""

import json
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pyautoattack import AutoAttack
from safetensors.torch import load_file, save_file
from torch import nn

from common import BenchmarkRunner
from epsbench import Batch, Threat
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.core.torch_files import read_torch_file
from epsbench.data.builtin import BuiltinDataset
from epsbench.models.architectures import build_model
from epsbench.runtime.cost import PassCounter
from epsbench.runtime.devices import get_machine_info, get_synchronized_time
from epsbench.training.loop import Trainer


@dataclass(frozen=True)
class ReferenceCase:
    """A model, its test images and its threat model. If `defense` is None, the model is pyautoattack's example."""

    name: str
    defense: str | None
    settings: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    dataset: str = "cifar10"
    norm: str = "linf"
    eps: str = "8/255"
    train_norm: str | None = None
    train_eps: str | None = None
    image_count: int = 1000
    skip_count: int = 0
    """The number of leading test images that are skipped. The rest are indexed from 0."""
    seed: int = 202
    is_robust: bool = True
    """Whether the speedup target applies. AutoAttack finishes early on a model with no robust images."""
    autoattack_stages: tuple[str, ...] | None = None
    """The stages that the reference runs, for a model on which the whole ensemble takes too long on a CPU."""

    @property
    def threat(self) -> Threat:
        return Threat.parse({"norm": self.norm, "eps": self.eps})

    def get_weights_path(self, runner: BenchmarkRunner) -> Path:
        return runner.cache_directory / f"{self.name}.safetensors"

    def load_batch(self, runner: BenchmarkRunner, image_count: int | None = None) -> Batch:
        image_count = image_count or self.image_count
        test_split = BuiltinDataset(self.dataset, runner.data_directory).test
        batch = test_split.take_subset(self.skip_count + image_count).load_batch(runner.device)
        return replace(batch[self.skip_count :], indices=batch.indices[:image_count])

    def load_model(self, runner: BenchmarkRunner) -> nn.Module:
        """Return the model in eval mode. Train it first if its weights are not cached."""
        if self.defense is None:
            return load_example_resnet().to(runner.device)
        data = BuiltinDataset(self.dataset, runner.data_directory)
        recipe = Recipe.parse({"arch": "small-cnn", "epochs": 6, "validation": 0} | self.recipe)
        path = self.get_weights_path(runner)
        if not path.exists():
            defense = Plugins().defenses[self.defense].parse(self.settings)
            threat = Threat.parse({"norm": self.train_norm or self.norm, "eps": self.train_eps or self.eps})
            training = Trainer(defense, recipe, data.train, 10, threat, self.seed, runner.device).fit()
            save_file({key: value.contiguous() for key, value in training.model.state_dict().items()}, path)
        model = build_model(recipe.arch, data.test.images.shape, 10)
        model.load_state_dict(load_file(path))
        return model.to(runner.device).eval()

    def load_autoattack_result(self, runner: BenchmarkRunner) -> dict[str, Any]:
        """Return the result of `run_reference_autoattack`. Compute it first if it is not cached."""
        path = runner.cache_directory / f"{self.name}.json"
        if not path.exists():
            model, batch = self.load_model(runner), self.load_batch(runner)
            result = run_reference_autoattack(model, batch, self.threat, self.autoattack_stages)
            path.write_text(json.dumps(result))
        return json.loads(path.read_text())


def load_example_resnet() -> nn.Module:
    """Return the naturally trained CIFAR-10 ResNet-18 that pyautoattack ships."""
    from pyautoattack.examples import resnet

    model = resnet.ResNet18()
    model.load_state_dict(read_torch_file(Path(resnet.__file__).with_name("model_test.pt")))
    return model.eval()


def run_reference_autoattack(
    model: nn.Module, batch: Batch, threat: Threat, stages: tuple[str, ...] | None = None
) -> dict[str, Any]:
    """Run pyautoattack's standard evaluation, or only its `stages`, with default settings on the unoptimized model."""
    passes, device = PassCounter(), batch.images.device
    hook = model.register_forward_hook(lambda module, inputs, logits: passes.count_passes(logits))
    attack = AutoAttack(model, eps=threat.radius, norm=threat.norm.capitalize(), seed=0, device=device)
    attack.attacks_to_run = list(stages or attack.attacks_to_run)
    start_time, cpu_start_time = get_synchronized_time(device), time.process_time()
    _, predictions = attack.run_standard_evaluation(batch.images, batch.labels)
    robust_indices = batch.indices[predictions == batch.labels].tolist()
    seconds = get_synchronized_time(device) - start_time
    hook.remove()
    return {
        "survivors": robust_indices,
        "wall_seconds": seconds,
        "cpu_seconds": time.process_time() - cpu_start_time,
        "passes": passes.forward_count + passes.backward_count,
        "machine": get_machine_info(device).model_dump(),
    }


_GRAYSCALE_RECIPE = {"epochs": 5, "crop": 0, "lr": 0.1}
_FASHION_CASE = ReferenceCase(
    "fashion", "pgd", {"steps": 3}, _GRAYSCALE_RECIPE | {"epochs": 3}, "fashion-mnist", eps="0.1", seed=505
)
_OVERFITTED_CASE = ReferenceCase(
    "fgsm-overfitted",
    "fgsm",
    recipe=_GRAYSCALE_RECIPE | {"flip": False},
    dataset="fashion-mnist",
    eps="0.15",
    train_eps="0.2",
    is_robust=False,
)
_APGD_STAGES = ("apgd-ce", "apgd-t")
PGD_CASE = ReferenceCase("pgd", "pgd", {"steps": 3})
NATURAL_RESNET_CASE = ReferenceCase(
    "resnet18-natural",
    None,
    eps="1/255",
    image_count=100,
    skip_count=100,
    is_robust=False,
    autoattack_stages=_APGD_STAGES,
)

REFERENCE_CASES = [
    PGD_CASE,
    ReferenceCase("trades-silu", "trades", {"steps": 3}, {"arch": "small-cnn-silu", "lr": 0.1}),
    ReferenceCase("fast", "fast"),
    _OVERFITTED_CASE,
    ReferenceCase("ssds-p", "ssds-p", eps="2/255", train_eps="8/255", seed=303, is_robust=False),
    ReferenceCase("pgd-l2", "pgd", {"steps": 3}, norm="l2", eps="0.5", image_count=500),
    _FASHION_CASE,
    ReferenceCase(
        "wrn-16-1",
        "fast",
        recipe={"arch": "wrn-16-1", "epochs": 1, "batch_size": 64, "lr": 0.1},
        image_count=200,
        seed=606,
        autoattack_stages=_APGD_STAGES,
    ),
    NATURAL_RESNET_CASE,
]

L1_CASES = [
    replace(PGD_CASE, norm="l1", eps="12", train_eps="8/255", train_norm="linf", image_count=334),
    ReferenceCase(
        "fashion-l1",
        "pgd",
        {"steps": 5},
        _GRAYSCALE_RECIPE | {"epochs": 1},
        "fashion-mnist",
        norm="l1",
        eps="10",
        image_count=200,
        seed=707,
    ),
]

# AutoAttack's time is proportional to the number of robust images, which these counts keep between 100 and 200.
_TIMED_IMAGE_COUNTS = {"pgd": 500, "fast": 500, "pgd-l2": 350, "trades-silu": 500, "fashion": 250}
_CASES_BY_NAME = {case.name: case for case in REFERENCE_CASES}
TIMED_CASES = [replace(_CASES_BY_NAME[name], image_count=count) for name, count in _TIMED_IMAGE_COUNTS.items()]

SWEEP_CASES = [case for case in REFERENCE_CASES if case.name in ("pgd", "trades-silu", "pgd-l2", "fashion")]

_TUNING_FAST_CASE = ReferenceCase("tuning-fast", "fast", recipe={"epochs": 4}, skip_count=2000, seed=1)
TUNING_CASES = [
    _TUNING_FAST_CASE,
    replace(_TUNING_FAST_CASE, name="tuning-l2", norm="l2", eps="0.5"),
    replace(_FASHION_CASE, name="tuning-fashion", recipe=_GRAYSCALE_RECIPE | {"epochs": 2}, skip_count=2000, seed=2),
    replace(_TUNING_FAST_CASE, name="tuning-natural", defense="natural", eps="1/255", seed=3),
    replace(
        _OVERFITTED_CASE,
        name="tuning-overfitted",
        recipe=_OVERFITTED_CASE.recipe | {"epochs": 4},
        skip_count=2000,
        seed=4,
    ),
]
