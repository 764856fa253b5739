"""Loads a private copy of an external model, adds its preprocessing and computes its fingerprint."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from epsbench.core.batch import Batch
from epsbench.core.errors import InputError
from epsbench.core.files import compute_digest
from epsbench.core.records import ModelInfo
from epsbench.core.seeding import fork_seeded_rng
from epsbench.core.user_code.imports import use_import_scope
from epsbench.models.architectures.preprocessing import Shape, add_preprocessing, get_network_shape
from epsbench.models.architectures.variants import Variant
from epsbench.models.inspection.mismatch import Sample, detect_mismatch
from epsbench.models.inspection.normalization import IDENTITY, Normalization, measure_own_normalization
from epsbench.models.inspection.probe import ModelProbe
from epsbench.models.inspection.variant_selection import choose_variant
from epsbench.models.loading import construction, fingerprints, trainable
from epsbench.models.loading.adapters import add_dequantized_surrogate
from epsbench.models.loading.checkpoint import Checkpoint
from epsbench.models.loading.copying import WithCapturedModules
from epsbench.models.loading.hugging_face_zoo import build_hugging_face_model
from epsbench.models.loading.robustbench_zoo import ZooEntry, build_robustbench_model
from epsbench.models.loading.spec import ModelSpec
from epsbench.models.loading.stored_architecture import StoredArchitecture, read_stored_architecture
from epsbench.models.loading.timm_zoo import get_timm_config
from epsbench.models.loading.weights import compute_weights_digest
from epsbench.models.loading.zoo_presets import ZooPreset
from epsbench.models.loading.zoos import find_zoo_preset
from epsbench.runtime.reference import ReferenceModel
from epsbench.runtime.straight_through import WithSurrogate

type SampleLoader = Callable[[int, tuple[str, ...] | None, torch.device], Sample]
"""Takes a model's class count and class names, and the device."""


@dataclass(frozen=True)
class LoadContext:
    """The properties of the run that loading depends on."""

    probe: Tensor
    """A few test images on the CPU, which the model is run on when it is loaded."""
    class_count: int
    default_arch: str
    image_size: int | None
    """The side length to which the model resizes images internally."""
    model_directory: Path
    zoo_entry: ZooEntry | None = None

    @property
    def shape(self) -> Shape:
        _, channels, height, width = self.probe.shape
        return channels, height, width


@dataclass(frozen=True)
class LoadedModel:
    """A model that takes images in [0, 1]."""

    reference: ReferenceModel
    """The model, on the CPU."""
    weights_sha256: str
    fingerprint: str
    source_digest: str
    """The digest of the weights and the source files. Unlike the fingerprint, it is the same on every machine."""
    probe_logits: Tensor | None
    applied_normalization: Normalization | None
    own_normalization: Normalization | None
    unused_tensors: list[str]


@dataclass(frozen=True)
class Inspection:
    """The result of checking a model during planning. A job reloads the model from `variant`."""

    info: ModelInfo
    variant: Variant | None
    source_digest: str
    probe_logits: list[list[float]] | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    """The reasons to mark every result of the model as unreliable."""
    unused_tensors: tuple[str, ...]
    class_names: tuple[str, ...] | None = None

    def matches_model(self, loaded: LoadedModel) -> bool:
        """Return whether `loaded` is the inspected model, up to rounding differences between machines."""
        if loaded.source_digest != self.source_digest:
            return False
        if self.probe_logits is None or loaded.probe_logits is None or loaded.reference.is_stochastic:
            return True
        expected, actual = torch.tensor(self.probe_logits).nan_to_num(0, 0, 0), loaded.probe_logits.nan_to_num(0, 0, 0)
        return bool((expected - actual).norm() <= 1e-2 * expected.norm())


class ModelLoader:
    """Loads the model that `spec` names, or copies the in-memory `module`."""

    def __init__(self, spec: ModelSpec, context: LoadContext, module: nn.Module | None = None) -> None:
        self.spec, self.context, self.module = spec, context, module
        self._class_count = None
        """The `num_classes` of a factory that is the architecture of `spec.weights`."""
        stored = self._stored_architecture
        if (
            stored
            and stored.custom
            and not (spec.source or spec.arch or trainable.is_registered_timm_name(stored.arch))
        ):
            raise InputError(f"{spec.weights} contains weights of {stored.arch}; name that code with --arch")
        arch = spec.arch or (stored.arch if stored and not spec.source else "")
        if trainable.is_custom_architecture(arch):
            self.spec, self._class_count = spec.model_copy(update={"source": arch, "arch": None}), context.class_count
        if stored and stored.custom:
            self._class_count = stored.custom.class_count
        self.import_directory = construction.get_import_directory(self.spec)

    def inspect_model(self, get_sample: SampleLoader, device: torch.device) -> Inspection:
        """Load the model and check it on `device`. `get_sample` returns clean images for its classes."""
        with use_import_scope(self.import_directory), redirect_stdout(sys.stderr):
            variant = layout = self._find_layout()
            loaded = self.load(layout)
            class_count, class_names = loaded.reference.class_count, self._preset.class_names if self._preset else None
            class_names = class_names if class_names and len(class_names) == class_count else None
            sample = get_sample(class_count, class_names, device)
            notes, warning = [], None
            # Weights that epsbench trained and a zoo's pretrained weights define their architecture and preprocessing.
            is_self_describing = (self._stored_architecture and layout) or (self.spec.zoo and not self.spec.weights)
            if not is_self_describing:
                variant, warning = self._check_against_data(layout, loaded, sample)
            if layout and variant and variant != layout:
                loaded = self.load(variant)
                notes.append(f"the weights fit {variant.describe_difference(layout)}, and were loaded as that variant")
        if self._stored_architecture and self._stored_architecture.wrapped_by:
            notes.append(f"the weights are evaluated without the wrapper of {self._stored_architecture.wrapped_by}")
        return Inspection(
            info=ModelInfo(
                name=self.spec.label,
                family=loaded.fingerprint,
                fingerprint=loaded.fingerprint,
                weights_sha256=loaded.weights_sha256,
                scale="given models",
            ),
            variant=variant,
            source_digest=loaded.source_digest,
            probe_logits=None if loaded.probe_logits is None else loaded.probe_logits.tolist(),
            notes=tuple(notes),
            warnings=(warning,) if warning else (),
            unused_tensors=tuple(loaded.unused_tensors),
            class_names=class_names,
        )

    def load(self, variant: Variant | None) -> LoadedModel:
        """Return a new copy of the model. `variant` is None unless the model has a built-in architecture."""
        with use_import_scope(self.import_directory), redirect_stdout(sys.stderr), fork_seeded_rng("load"):
            network = self._build_network(variant)
            module, stored_normalization = network.module, network.stored_normalization
            # The digests are computed before `ReferenceModel` converts the weights to float32 and calls the model.
            weights_sha256 = compute_weights_digest(module.state_dict())
            if network.captured_modules:
                module = WithCapturedModules(module, network.captured_modules)
            normalization = self._choose_normalization(network)
            model = self._add_preprocessing(module, normalization)
            if stored_normalization and not self.spec.mean:
                weights_sha256 = compute_weights_digest(model.state_dict())
            if self.spec.surrogate:
                surrogate = construction.build_surrogate(self.spec.surrogate, module)
                module, variant = WithSurrogate(module, surrogate.module), None
                network = replace(network, code_digest=compute_digest(network.code_digest, surrogate.code_digest))
                model = self._add_preprocessing(module, normalization)
            fingerprint_parts: list[object] = [
                weights_sha256,
                network.code_digest,
                fingerprints.describe_structure(model),
            ]
            # Its layers fully describe a built-in architecture. Any other code may depend on further state.
            state_digest = None if variant else fingerprints.compute_state_digest(model)
            reference = self._make_reference(add_dequantized_surrogate(model))
            own_normalization = None if variant else measure_own_normalization(module, self._network_shape)
            if own_normalization and stored_normalization and own_normalization.is_close(stored_normalization):
                # The model's code already applies the constants that the checkpoint stores.
                reference, normalization = self._make_reference(self._add_preprocessing(module, IDENTITY)), None
            outputs = None if variant else fingerprints.compute_probe_outputs(reference, self.context.probe[:1])
        if outputs:
            output_digest = compute_digest(compute_weights_digest({"logits": outputs[0], "gradient": outputs[1]}))
            fingerprint_parts += [state_digest, output_digest]
        return LoadedModel(
            reference=reference,
            weights_sha256=weights_sha256,
            fingerprint=compute_digest(*fingerprint_parts),
            source_digest=compute_digest(weights_sha256, network.code_digest),
            probe_logits=outputs[0] if outputs else None,
            applied_normalization=normalization,
            own_normalization=own_normalization,
            unused_tensors=network.unused_tensors,
        )

    def _check_against_data(
        self, layout: Variant | None, loaded: LoadedModel, sample: Sample
    ) -> tuple[Variant | None, str | None]:
        """Return the variant that fits `sample`, and a warning for any remaining mismatch.

        If the device runs out of memory, the check is repeated on the first half of `sample`.
        """
        batch, variant = sample.batch, layout
        try:
            with fork_seeded_rng("probe"):
                probe = ModelProbe(
                    loaded.reference.to(batch.images.device),
                    batch,
                    loaded.applied_normalization,
                    loaded.own_normalization,
                )
                if layout:
                    variant, probe = choose_variant(layout, probe, partial(self._make_variant_probe, batch))
                return variant, detect_mismatch(probe, sample)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        return self._check_against_data(layout, loaded, replace(sample, batch=batch[: len(batch) // 2]))

    def _make_variant_probe(self, batch: Batch, variant: Variant) -> ModelProbe:
        """Load the weights as `variant` without computing a fingerprint, and return a probe of it on `batch`."""
        with fork_seeded_rng("load"):
            network = self._build_network(variant)
            normalization = self._choose_normalization(network)
            reference = self._make_reference(self._add_preprocessing(network.module, normalization))
        return ModelProbe(reference.to(batch.images.device), batch, normalization, own_normalization=None)

    def _add_preprocessing(self, module: nn.Module, normalization: Normalization | None) -> nn.Module:
        if not normalization and not self._image_size:
            return module
        normalization = normalization or IDENTITY
        return add_preprocessing(module, normalization.mean, normalization.std, self._image_size)

    def _make_reference(self, model: nn.Module) -> ReferenceModel:
        return ReferenceModel(model, self.context.probe, self.context.class_count)

    @cached_property
    def _checkpoint(self) -> Checkpoint | None:
        return Checkpoint(self.spec.weights.expanduser()) if self.spec.weights else None

    @cached_property
    def _stored_architecture(self) -> StoredArchitecture | None:
        return read_stored_architecture(self._checkpoint.path) if self._checkpoint else None

    @cached_property
    def _preset(self) -> ZooPreset | None:
        return find_zoo_preset(self.spec)

    @cached_property
    def _image_size(self) -> int | None:
        """The side length to which the model resizes images internally, or None if it does not resize them."""
        size = self.context.image_size
        if self._stored_architecture and (self._stored_architecture.custom or not self.spec.source):
            size = size or self._stored_architecture.image_size
        elif self.spec.zoo == "timm" and get_timm_config(self.spec.zoo_name).get("fixed_input_size"):
            size = size or get_timm_config(self.spec.zoo_name)["input_size"][-1]
        elif self._preset:
            size = size or self._preset.fixed_size
        return None if self.context.shape[1:] == (size, size) else size

    @property
    def _network_shape(self) -> Shape:
        return get_network_shape(self.context.shape, self._image_size)

    def _find_layout(self) -> Variant | None:
        if self.spec.source or self._checkpoint is None:
            return None
        stored, arch = self._stored_architecture, self.spec.arch
        if stored and arch and stored.arch != arch:
            raise InputError(
                f"{self.spec.weights} contains weights of {stored.arch}, not of {arch}; "
                "omit --arch, or set it for each model in a study"
            )
        arch = arch or (stored.arch if stored else self.context.default_arch)
        return construction.find_layout(arch, self._checkpoint, self._network_shape)

    def _build_network(self, variant: Variant | None) -> construction.Network:
        spec, checkpoint, channel_count = self.spec, self._checkpoint, self.context.shape[0]
        if variant and checkpoint:
            return construction.build_from_variant(variant, checkpoint, spec.weights_key, self._network_shape)
        if spec.zoo == "timm":
            return construction.build_from_timm(spec.zoo_name, checkpoint, spec.weights_key, channel_count)
        if spec.zoo == "torchvision":
            return construction.build_from_torchvision(spec.zoo_name, checkpoint, spec.weights_key, channel_count)
        if self.context.zoo_entry:
            return construction.Network(build_robustbench_model(self.context.zoo_entry, self.context.model_directory))
        if spec.zoo == "hf":
            network = construction.Network(build_hugging_face_model(spec.zoo_name))
        elif self.module is not None:
            network = construction.copy_network(self.module)
        elif factory := trainable.get_live_factory(str(spec.source)):
            network = construction.build_from_factory(factory, str(spec.source), self._class_count)
        else:
            network = construction.build_from_source(spec, self._class_count)
        if checkpoint is None:
            return network
        return construction.load_checkpoint(network, checkpoint, spec.weights_key, channel_count)

    def _choose_normalization(self, network: construction.Network) -> Normalization | None:
        """Return the first available of the checkpoint's normalization, the user's and the zoo's."""
        spec, stored, channel_count = self.spec, network.stored_normalization, self.context.shape[0]
        if spec.mean and spec.std:
            if not {len(spec.mean), len(spec.std)} <= {1, channel_count}:
                raise InputError(
                    f"mean={spec.mean} and std={spec.std} must each have one value, or one per channel "
                    f"({channel_count})"
                )
            if (max_value := max(*spec.mean, *spec.std)) > 2:
                raise InputError(f"mean and std are in the units of images in [0, 1]; divide {max_value:g} by 255")
            requested = Normalization(spec.mean, spec.std)
            if stored and not stored.is_close(requested):
                raise InputError(
                    f"{spec.weights} stores a normalization with {stored}, which differs from the requested "
                    f"{requested}; omit --mean and --std, or remove the normalization from the file"
                )
            return stored or requested
        if self._preset and not stored:
            return self._preset.normalization
        if stored or spec.zoo != "timm":
            return stored
        config = get_timm_config(spec.zoo_name)
        stem = next(layer for layer in network.module.modules() if isinstance(layer, nn.Conv2d))
        if stem.in_channels != len(config["mean"]):
            raise InputError(f"timm has no normalization for in_chans={stem.in_channels}; pass --mean and --std")
        return Normalization(tuple(config["mean"]), tuple(config["std"]))
