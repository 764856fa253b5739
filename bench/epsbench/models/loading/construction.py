"""Builds the network that a `ModelSpec` names, and loads its weights."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from epsbench.core.errors import InputError, format_exception
from epsbench.core.files import compute_digest, compute_file_digest
from epsbench.core.user_code.imports import import_file
from epsbench.core.user_code.source_hashing import compute_source_digest
from epsbench.models.architectures.networks import ARCHITECTURES
from epsbench.models.architectures.preprocessing import Shape
from epsbench.models.architectures.variants import Variant, list_layouts
from epsbench.models.inspection.normalization import Normalization
from epsbench.models.loading.adapters import Exported
from epsbench.models.loading.checkpoint import Checkpoint, Selection
from epsbench.models.loading.copying import copy_model, unwrap_model
from epsbench.models.loading.spec import FactoryReference, ModelSpec
from epsbench.models.loading.timm_zoo import build_timm_model, infer_timm_options
from epsbench.models.loading.torchvision_zoo import build_torchvision_model, has_auxiliary_heads
from epsbench.models.loading.weights import WeightsMismatchError, assign_weights


@dataclass(frozen=True)
class Network:
    """A network with its weights, before epsbench adds any preprocessing."""

    module: nn.Module
    code_digest: str = ""
    captured_modules: list[nn.Module] = field(default_factory=list)
    """The modules that `module` calls through closures or globals, and that are not its submodules."""
    stored_normalization: Normalization | None = None
    unused_tensors: list[str] = field(default_factory=list)


def get_import_directory(spec: ModelSpec) -> Path | None:
    """Return the directory from which the code of `spec` imports its modules, or None if it has no such code."""
    if spec.arch:
        spec = ModelSpec(source=spec.arch)
    # The location "live" marks an in-memory model.
    if spec.zoo or spec.is_exported or not spec.factory.is_valid or spec.factory.location == "live":
        return None
    return spec.factory.file_path.expanduser().resolve().parent if spec.factory.file_path else Path.cwd()


def copy_network(model: nn.Module) -> Network:
    try:
        module, captured_modules = copy_model(unwrap_model(model))
    except Exception as error:
        raise InputError(
            f"the model cannot be deep-copied, and epsbench evaluates only a copy ({format_exception(error)})"
        ) from error
    return Network(module, captured_modules=captured_modules)


def build_from_source(spec: ModelSpec, class_count: int | None = None) -> Network:
    """Build file.py:factory, package.module:factory or FILE.pt2. The caller enters the import scope of `spec`."""
    if spec.is_exported:
        path = Path(str(spec.source)).expanduser()
        return Network(Exported(path), compute_file_digest(path))
    reference = spec.factory
    if not reference.is_valid:
        raise InputError(
            f"{spec.source!r} does not name a model. Write file.py:factory, package.module:factory, timm:NAME, "
            "hf:NAME, torchvision:NAME, robustbench:NAME or FILE.pt2; "
            "a weights file goes to --weights, with --arch or --model"
        )
    with _report_build_error(str(spec.source)):
        module, factory = _import_factory(reference)
    network = build_from_factory(factory, str(spec.source), class_count)
    return replace(network, code_digest=compute_digest(reference.name, compute_source_digest([module.__name__])))


def build_surrogate(source: str, network: nn.Module) -> Network:
    """Call the factory that `source` names on `network`."""
    reference = ModelSpec(source=source).factory
    if not reference.is_valid:
        raise InputError(f"surrogate={source} must be file.py:factory or package.module:factory")
    with _report_build_error(source):
        module, factory = _import_factory(reference)
        surrogate = factory(network)
    if not isinstance(surrogate, nn.Module):
        raise InputError(f"{source} returned a {type(surrogate).__name__}, not an nn.Module")
    return Network(surrogate, compute_digest(reference.name, compute_source_digest([module.__name__])))


def _import_factory(reference: FactoryReference) -> tuple[ModuleType, Any]:
    module = import_file(reference.file_path.expanduser()) if reference.file_path else import_module(reference.location)
    return module, reduce(getattr, reference.name.split("."), module)


def build_from_factory(factory: Callable[..., Any], name: str, class_count: int | None = None) -> Network:
    """Call `factory`, with `class_count` as `num_classes` if it accepts that keyword. A module is its own factory."""
    with _report_build_error(name):
        arguments = {"num_classes": class_count} if class_count and _accepts_class_count(factory) else {}
        model = factory if isinstance(factory, nn.Module) else factory(**arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}, not an nn.Module")
    try:
        # A factory may return an instance that it also returns for another model, or that the user still holds.
        return copy_network(model)
    except InputError:
        # An instance that cannot be copied is usable only if the factory creates a new one on each call.
        if model is factory or model is factory(**arguments):
            raise
        return Network(unwrap_model(model))


def _accepts_class_count(factory: Callable[..., Any]) -> bool:
    parameters = inspect.signature(factory).parameters.values()
    return any(each.name == "num_classes" or each.kind == each.VAR_KEYWORD for each in parameters)


@contextmanager
def _report_build_error(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"building {name} failed with {format_exception(error)}") from error


def load_checkpoint(network: Network, checkpoint: Checkpoint, key: str | None, channel_count: int) -> Network:
    selection = checkpoint.select_weights(network.module.state_dict(), key, channel_count)
    assign_weights(network.module, selection.weights, checkpoint.path)
    return replace(network, stored_normalization=selection.normalization, unused_tensors=selection.unused_tensors)


def build_from_timm(name: str, checkpoint: Checkpoint | None, key: str | None, channel_count: int) -> Network:
    """Build the timm model `name`, with the head and stem of `checkpoint` if it was fine-tuned."""
    model = build_timm_model(name, pretrained=checkpoint is None)
    if checkpoint is None:
        return Network(model)
    if options := infer_timm_options(model, checkpoint.select_weights(model.state_dict(), key, channel_count).weights):
        model = build_timm_model(name, pretrained=False, **options)
    return load_checkpoint(Network(model), checkpoint, key, channel_count)


def build_from_torchvision(name: str, checkpoint: Checkpoint | None, key: str | None, channel_count: int) -> Network:
    """Build the torchvision model `name`, with the head of `checkpoint` if it was fine-tuned."""
    if checkpoint is None:
        return Network(build_torchvision_model(name, None))
    options: dict[str, Any] = {}
    model = build_torchvision_model(name, checkpoint.path)
    state = model.state_dict()
    if has_auxiliary_heads(name) and not checkpoint.count_matches(
        [each for each in state if each.lower().startswith("aux")]
    ):
        options["aux_logits"] = False
        state = (model := build_torchvision_model(name, checkpoint.path, **options)).state_dict()
    head_name = [each for each, tensor in state.items() if tensor.ndim > 1][-1]
    class_count = len(checkpoint.select_weights(state, key, channel_count).weights[head_name])
    if class_count != len(state[head_name]):
        model = build_torchvision_model(name, checkpoint.path, num_classes=class_count, **options)
    return load_checkpoint(Network(model), checkpoint, key, channel_count)


def find_layout(arch: str, checkpoint: Checkpoint, shape: Shape) -> Variant:
    """Return the layout of `arch` whose tensor names best match `checkpoint`."""

    def score_layout(layout: Variant) -> int:
        """Return the count of tensors of `layout` that the checkpoint has, minus the count that it lacks."""
        names = [name for name in layout.map_tensor_names(shape) if not name.endswith("num_batches_tracked")]
        return 2 * checkpoint.count_matches(names) - len(names)

    layouts = list_layouts(arch)
    return max(layouts, key=score_layout) if len(layouts) > 1 else layouts[0]


def build_from_variant(variant: Variant, checkpoint: Checkpoint, key: str | None, shape: Shape) -> Network:
    """Build a built-in architecture for images of `shape`, with as many classes as `checkpoint` has."""
    try:
        selection = select_variant_weights(variant, checkpoint, key, shape)
        matrices = [tensor for tensor in selection.weights.values() if tensor.ndim == 2]
        model = variant.build_network(shape, class_count=len(matrices[-1]) if matrices else 2)
        assign_weights(model, selection.weights, checkpoint.path)
    except WeightsMismatchError as error:
        raise WeightsMismatchError(f"{error}. {_suggest_architecture(variant, checkpoint, key, shape)}") from None
    return Network(model, stored_normalization=selection.normalization, unused_tensors=selection.unused_tensors)


def select_variant_weights(variant: Variant, checkpoint: Checkpoint, key: str | None, shape: Shape) -> Selection:
    builtin_names = variant.map_tensor_names(shape)
    selection = checkpoint.select_weights(builtin_names, key, shape[0], variant.unused_prefixes)
    return replace(selection, weights={builtin_names[name]: tensor for name, tensor in selection.weights.items()})


def _suggest_architecture(failed_variant: Variant, checkpoint: Checkpoint, key: str | None, shape: Shape) -> str:
    description = f"The model is --arch {failed_variant.arch} for {'×'.join(map(str, shape))} images"
    for arch in ARCHITECTURES:
        try:
            select_variant_weights(find_layout(arch, checkpoint, shape), checkpoint, key, shape)
        except InputError:
            continue
        if arch.startswith(failed_variant.arch):
            break
        return f"{description}; the tensor names are those of --arch {arch}"
    return f"{description}; pass any other network with --model FILE.py:FACTORY or --model timm:NAME"
