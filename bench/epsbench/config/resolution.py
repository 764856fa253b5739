"""Resolves a study into a `RunConfig`. All of a run's input is validated here, and nothing is written."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch

from epsbench.config import zoo_protocols
from epsbench.config.devices import resolve_devices, resolve_rank_devices
from epsbench.config.external_models import ModelSource, inspect_models
from epsbench.config.inputs import DataSpec, InMemoryInputs, RunData
from epsbench.config.options import ExecutionOptions
from epsbench.config.plugin_digests import compute_plugin_digest
from epsbench.config.plugin_resolution import ResolvedAttack, ResolvedDefense, ResolvedPlugins, resolve_plugins
from epsbench.config.run_config import AttackConfig, ImageRange, RunConfig, TrainingConfig
from epsbench.config.study import Study, ThreatSpec
from epsbench.config.threat_support import list_attack_threats, list_defense_threats
from epsbench.config.training_inputs import (
    RecipeInputs,
    check_defense_with_recipe,
    complete_image_size,
    inspect_recipe_inputs,
)
from epsbench.core.errors import InputError
from epsbench.core.manifests import get_defense_manifest
from epsbench.core.optional_imports import import_optional
from epsbench.core.plugin import PluginSpec
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.core.threats import Threat
from epsbench.data.catalog import DatasetDefaults
from epsbench.data.encoded_dataset import EncodedDataset
from epsbench.data.split import NoTrainingImagesError, Split
from epsbench.evaluation.direct import DirectEvaluation
from epsbench.evaluation.evaluator import list_shard_ranges
from epsbench.runtime.backends.base import BackendOption
from epsbench.runtime.selection import check_backend_device

_SMALL_SOURCE_ARCH, _SMALL_SOURCE_MAX_EPOCHS = "small-cnn", 10
"""The recipe of the transfer source in a run that trains nothing else."""


def resolve_run_config(
    study: Study, execution: ExecutionOptions, command: str = "", in_memory: InMemoryInputs | None = None
) -> RunConfig:
    """Return the configuration of a run of `study`. Raise InputError for any invalid input."""
    deadline = None if execution.time_limit is None else time.time() + execution.time_limit
    in_memory = InMemoryInputs() if in_memory is None else in_memory
    devices = resolve_devices(execution)
    if execution.tensorboard:
        import_optional("tensorboard")
    if execution.executor != "slurm":
        for device in devices:
            check_backend_device(execution.backend, device)
    data, defaults = open_data(study, in_memory)
    threats = tuple(dict.fromkeys(_resolve_threat(spec, defaults) for spec in study.threats))
    train_threat = _resolve_threat(study.train_threat, defaults) if study.train_threat else None
    if train_threat and not study.defenses:
        raise InputError("--train-threat needs a --defense to train")
    plugins = Plugins(study.plugins, in_memory.plugin_classes)
    resolved = resolve_plugins(study, plugins, defaults.recipe)
    list_threats = partial(list_defense_threats, threats=threats, train_threat=train_threat)
    resolved = replace(resolved, defenses=list(filter(list_threats, resolved.defenses)))
    attack_threats = list_attack_threats(resolved.attacks, threats)
    model_names = [*(defense.label for defense in resolved.defenses), *(spec.label for spec in study.models)]
    _check_model_names(model_names)
    world_sizes = {defense.recipe.world_size for defense in resolved.defenses}
    rank_devices = resolve_rank_devices(execution, devices, world_sizes)
    uses_other_processes = execution.executor != "local" or (execution.workers or len(devices)) > 1 or rank_devices
    if in_memory.on_epoch and uses_other_processes:
        raise InputError("on_epoch cannot be called from other processes; use one, or pass tensorboard=True instead")

    sources = {threat: _list_model_sources(study, threat, data, defaults, in_memory) for threat in threats}
    inspection_device = devices[0] if execution.executor == "local" else torch.device("cpu")
    models, data = inspect_models([source for each in sources.values() for source in each], data, inspection_device)

    test_data = data.describe_split(data.test)
    take_subset = cache(data.test.take_subset)  # Attacks on the same images share the digests of their shards.
    attacks = [
        _configure_attack(attack, take_subset(attack.image_limit), supported, devices[0], execution.backend)
        for attack, supported in zip(resolved.attacks, attack_threats, strict=True)
        if supported
    ]
    inspect_recipe = cache(partial(inspect_recipe_inputs, data=data))

    def configure_training(defense: ResolvedDefense) -> TrainingConfig:
        return _configure_training(defense, list_threats(defense), train_threat, data, inspect_recipe)

    return RunConfig(
        title=study.title,
        command=command,
        threats=threats,
        train_threat=train_threat,
        seeds=tuple(dict.fromkeys(study.seeds)),
        trainings=tuple(map(configure_training, resolved.defenses)),
        transfer_source=_configure_transfer_source(resolved, model_names, plugins, configure_training),
        external_models={threat: tuple(models[source] for source in sources[threat]) for threat in threats},
        attacks=tuple(attacks),
        test_data=test_data,
        execution=execution,
        devices=devices,
        rank_devices=rank_devices,
        on_epoch=in_memory.on_epoch,
        deadline=deadline,
        data=data,
        plugins=plugins,
        plugin_files=tuple(study.plugins),
        has_in_memory_inputs=bool(in_memory),
    )


def open_data(study: Study, in_memory: InMemoryInputs) -> tuple[RunData, DatasetDefaults]:
    """Open the study's data set, and return it with its defaults.

    `study.image_size` resizes and crops the files of an image folder. Other data is resized inside the model.
    """
    spec = DataSpec(study.dataset, study.data_dir, study.n)
    data = RunData(spec, in_memory.dataset) if in_memory.dataset else spec.open_data()
    imagenet_entries = zoo_protocols.list_imagenet_entries(study, data.dataset)
    defaults = zoo_protocols.choose_dataset_defaults(study, imagenet_entries)
    if isinstance(data.dataset, EncodedDataset):
        return data.with_decode_options(zoo_protocols.choose_decode_options(study, imagenet_entries)), defaults
    return data, replace(defaults, recipe=defaults.recipe.model_copy(update={"image_size": study.image_size}))


def _resolve_threat(spec: ThreatSpec, defaults: DatasetDefaults) -> Threat:
    return Threat.parse({"norm": spec.norm, "eps": getattr(defaults, spec.norm) if spec.eps is None else spec.eps})


def _check_model_names(names: list[str]) -> None:
    if not names:
        raise InputError("nothing to evaluate: name a --defense, a --model or --weights (see `bench list`)")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"two models are both called {name!r}; name them, as in --model NAME=...")


def _list_model_sources(
    study: Study, threat: Threat, data: RunData, defaults: DatasetDefaults, in_memory: InMemoryInputs
) -> list[ModelSource]:
    return [
        ModelSource(
            spec=spec,
            default_arch=defaults.recipe.arch,
            image_size=defaults.recipe.image_size,
            model_directory=study.model_dir,
            zoo_entry=zoo_protocols.find_zoo_entry(spec, data.dataset, threat.norm),
            info_directory=study.model_info,
            module=in_memory.modules.get(spec.label),
        )
        for spec in study.models
    ]


def _configure_attack(
    attack: ResolvedAttack, images: Split, threats: tuple[Threat, ...], device: torch.device, backend: BackendOption
) -> AttackConfig:
    """Check that `attack` fits `images` under each of `threats`, and hash its inputs."""
    plugin = attack.plugin
    if plugin.role_traits.reads_examples:
        for chunk in images.split_into_chunks():
            for threat in threats:
                plugin.check_images(chunk.load_batch(), threat)
    ranges = list_shard_ranges(plugin, len(images), images.images.shape, device)
    return AttackConfig(
        **vars(attack),
        code_digest=compute_plugin_digest(plugin),
        input_digest=plugin.inspect_inputs(images)
        if isinstance(plugin, DirectEvaluation)
        else plugin.get_input_digest(),
        threats=threats,
        image_ranges=tuple(ImageRange(start, stop, images.get_range(start, stop).digest) for start, stop in ranges),
        backend=backend,
    )


def _configure_training(
    defense: ResolvedDefense,
    threats: tuple[Threat, ...],
    train_threat: Threat | None,
    data: RunData,
    inspect_recipe: Callable[[Recipe], RecipeInputs],
) -> TrainingConfig:
    """Check that `defense` can be trained on `data`, and hash its inputs."""
    split = data.dataset.train
    if len(split) < 2:
        raise InputError(f"{data.dataset.name} has only one training image")
    defense = replace(defense, recipe=complete_image_size(defense.recipe, split.images.shape))
    code_digest = compute_plugin_digest(defense.plugin)
    check_defense_with_recipe(defense.plugin, defense.recipe, train_threat or threats[0], data)
    inputs = inspect_recipe(defense.recipe)
    return TrainingConfig(
        **vars(defense), code_digest=code_digest, data=data.describe_split(split), inputs=inputs, threats=threats
    )


def _configure_transfer_source(
    resolved: ResolvedPlugins,
    model_names: list[str],
    plugins: Plugins,
    configure_training: Callable[[ResolvedDefense], TrainingConfig],
) -> TrainingConfig | None:
    """Return a natural training if the run has a transfer attack, no natural model, and training images."""
    transfer_attacks = [attack for attack in resolved.attacks if attack.plugin.role_traits.is_transferred]
    name = get_defense_manifest().natural_defense
    if not transfer_attacks or name in (*model_names, *(defense.plugin.name for defense in resolved.defenses)):
        source = None
    else:
        recipe = resolved.recipe
        if recipe.world_size not in {each.recipe.world_size for each in resolved.defenses}:
            recipe = recipe.model_copy(update={"world_size": 1})
        if not resolved.defenses:
            epochs = min(_SMALL_SOURCE_MAX_EPOCHS, recipe.epochs)
            recipe = recipe.model_copy(update={"arch": _SMALL_SOURCE_ARCH, "epochs": epochs})
        defense = ResolvedDefense(name, PluginSpec(name), plugins.defenses.get_instance(PluginSpec(name)), recipe)
        try:
            source = configure_training(defense)
        except NoTrainingImagesError:
            source = None
    has_one_external_model = source is None and len(model_names) == 1 and not resolved.defenses
    if has_one_external_model and not all(attack.is_implied for attack in transfer_attacks):
        raise InputError("transfer needs a second model, or training images for a naturally trained source")
    return source
