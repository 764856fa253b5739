"""The conformance suite for plugins. Run it on a plugin file:

    python -m epsbench.testing my_plugin.py

or call `check_defense` and `check_attack` from your own tests. A failure raises AssertionError.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from epsbench.core.attack import Attack, Proposal, Target
from epsbench.core.batch import Batch
from epsbench.core.defense import Defense, Network
from epsbench.core.errors import InputError, TimeLimitReached
from epsbench.core.plugin import Plugin
from epsbench.core.recipe import OPTIMIZER_NAMES, Recipe
from epsbench.core.records import Epoch
from epsbench.core.registry import load_plugin_classes
from epsbench.core.seeding import fork_seeded_rng
from epsbench.core.threats import Threat
from epsbench.data.split import Split, TensorImages
from epsbench.models.architectures import build_model
from epsbench.runtime.optimized import optimize_model
from epsbench.training.loop import Trainer

_THREATS = [
    Threat.parse({"norm": norm, "eps": eps}) for norm, eps in {"linf": 0.05, "l2": 0.4, "l1": 3, "l0": 4}.items()
]
_IMAGE_SHAPE, _CLASS_COUNT = (3, 8, 10), 5
_RECIPE = Recipe(arch="small-cnn", epochs=3, batch_size=16, lr=0.02, crop=1, validation=0)


def check_defense(cls: type[Defense], **settings: Any) -> None:
    """Train the defense `cls` with `settings` with each optimizer, and under each norm that it supports.

    Training inputs and losses must be finite, the inputs must be inside the ball if `cls.stays_in_ball`, and a
    resumed run must end with the same weights as an uninterrupted one.
    """
    defense = cls.parse(settings, cls.name)
    with fork_seeded_rng("conformance"):
        data = Split.from_images(TensorImages(torch.rand(40, *_IMAGE_SHAPE)), torch.arange(40) % _CLASS_COUNT)
    threats = _list_supported_threats(defense)
    for threat in threats if defense.uses_threat else threats[:1]:
        _check_training(defense, data, threat, _RECIPE)
    for optimizer_name in [name for name in OPTIMIZER_NAMES if name != _RECIPE.optimizer]:
        _check_training(defense, data, threats[0], _RECIPE.apply_settings({"optimizer": optimizer_name, "epochs": 2}))


def _check_training(defense: Defense, data: Split, threat: Threat, recipe: Recipe) -> None:
    def make_trainer() -> Trainer:
        return Trainer(defense, recipe, data, _CLASS_COUNT, threat, 0, torch.device("cpu"))

    def interrupt_training(history: list[Epoch]) -> None:
        raise TimeLimitReached

    def perturb_and_check(net: Network, batch: Batch) -> torch.Tensor:
        inputs = original_perturb(net, batch)
        _check_shape(inputs, batch.images.shape, defense, "the result of perturb()")
        _check_condition(bool(inputs.isfinite().all()), defense, "perturb() returned non-finite values")
        is_inside = bool(threat.contains(inputs.detach(), batch.images).all())
        _check_condition(
            is_inside or not defense.stays_in_ball,
            defense,
            f"perturb() returned inputs outside {threat} or [0, 1]; set stays_in_ball = False if that is intended",
        )
        return inputs

    trainer = make_trainer()
    original_perturb = trainer.train_step.objective.perturb
    trainer.train_step.objective.perturb = perturb_and_check  # type: ignore[method-assign]
    uninterrupted = trainer.fit()
    with tempfile.TemporaryDirectory() as directory:
        checkpoint_path = Path(directory) / "checkpoint.pt"
        with suppress(TimeLimitReached):
            make_trainer().fit(checkpoint_path, after_epoch=interrupt_training)
        resumed = make_trainer().fit(checkpoint_path)
    weight_pairs = zip(uninterrupted.model.state_dict().values(), resumed.model.state_dict().values(), strict=True)
    _check_condition(
        all(torch.equal(expected, actual) for expected, actual in weight_pairs),
        defense,
        "a resumed run ends with different weights from an uninterrupted run; keep all state in buffers",
    )
    deployed_model = optimize_model(defense.wrap(uninterrupted.model), data.get_range(0, 4).load_batch().images)
    logits = deployed_model(data.load_batch().images)
    _check_shape(logits, (len(data), _CLASS_COUNT), defense, "the output of the model from wrap()")


def check_attack(cls: type[Attack], **settings: Any) -> None:
    """Run the attack `cls` with `settings` under each norm that it supports, of which there must be one.

    Candidates must be finite, inside the ball unless `cls.may_exceed_budget`, and identical for the same seed. The
    attack must also accept a batch of one image.
    """
    attack = cls.parse(settings, cls.name)
    with fork_seeded_rng("conformance"):
        images = torch.rand(6, *_IMAGE_SHAPE)
        network: nn.Module = build_model("small-cnn", _IMAGE_SHAPE, _CLASS_COUNT)
    model = optimize_model(network, images[:4])
    batch = Batch(images, model(images).argmax(dim=1), torch.arange(len(images)))
    for threat in _list_supported_threats(attack):
        # Indexing with a tensor copies the batch, so an attack that changes it in place cannot affect other calls.
        proposal, repeated = (_run_attack(attack, model, batch[batch.indices], threat) for _ in range(2))
        _check_shape(proposal.images, images.shape, attack, "the result of propose()")
        _check_condition(bool(proposal.images.isfinite().all()), attack, "propose() returned non-finite values")
        radii = images.new_tensor([float(radius) for radius in attack.get_radii(threat)])
        candidate_radii = radii[0] if proposal.radius_indices is None else radii[proposal.radius_indices]
        is_inside = bool(threat.contains(proposal.images, images, candidate_radii).all())
        _check_condition(
            is_inside or attack.may_exceed_budget or attack.minimizes_norm,
            attack,
            f"propose() returned candidates outside {threat} or [0, 1]",
        )
        _check_condition(
            torch.equal(proposal.images, repeated.images),
            attack,
            "propose() returned different candidates for the same seed",
        )
        single_proposal = _run_attack(attack, model, batch[batch.indices[:1]], threat)
        _check_shape(single_proposal.images, images[:1].shape, attack, "the result of propose() for one image")


def _run_attack(attack: Attack, model: Target, batch: Batch, threat: Threat) -> Proposal:
    with fork_seeded_rng("conformance"):
        result = attack.propose(model, batch, threat)
    return result if isinstance(result, Proposal) else Proposal(result)


def _list_supported_threats(plugin: Plugin) -> list[Threat]:
    threats = []
    for threat in _THREATS:
        with suppress(InputError):
            plugin.check_threat(threat)
            threats.append(threat)
    _check_condition(bool(threats), plugin, "check_threat() rejects every norm")
    return threats


def _check_shape(tensor: torch.Tensor, expected: tuple[int, ...], plugin: Plugin, description: str) -> None:
    message = f"{description} has shape {tuple(tensor.shape)}, expected {tuple(expected)}"
    _check_condition(tensor.shape == expected, plugin, message)


def _check_condition(condition: bool, plugin: Plugin, message: str) -> None:
    if not condition:
        raise AssertionError(f"{plugin.name}: {message}")


def main(paths: list[str]) -> None:
    if not paths:
        sys.exit("usage: python -m epsbench.testing PLUGIN.py ...")
    try:
        for cls in (cls for path in paths for cls in load_plugin_classes(Path(path))):
            if issubclass(cls, Defense):
                check_defense(cls)
            elif issubclass(cls, Attack):
                check_attack(cls)
            print(f"{cls.name} conforms")
    except (AssertionError, InputError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
