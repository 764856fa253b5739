"""Adapts `torch.export` programs and dynamically quantized models to the interface of a differentiable module."""

import copy
from functools import partial
from pathlib import Path
from typing import Any, Self, override
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from epsbench.core.errors import InputError, format_exception
from epsbench.runtime.straight_through import WithSurrogate


class Exported(nn.Module):
    """Runs the program at `path` on any device and with any batch size, whatever it was exported for.

    Stored fingerprints hash this class's name and attributes.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not path.is_file():
            raise InputError(f"no such file: {path}")
        try:
            exported = _load_on_cpu(path)
        except Exception as error:
            raise InputError(f"{path} is corrupt or is not a torch.export file ({format_exception(error)})") from error
        self.program = exported.module()
        self._program_device = "cpu"
        input_name = exported.graph_signature.user_inputs[0]
        batch_size = next(node for node in exported.graph.nodes if node.name == input_name).meta["val"].shape[0]
        if isinstance(batch_size, int):
            self.min_batch_size = self.max_batch_size = batch_size
        else:
            bounds = exported.range_constraints[batch_size.node.expr]
            self.min_batch_size, self.max_batch_size = int(bounds.lower), int(min(bounds.upper, 2**31))

    @override
    def train(self, mode: bool = True) -> Self:
        """Ignore `mode`. It was fixed at export, and the program raises an error on any attempt to change it."""
        return self

    def forward(self, images: Tensor) -> Any:
        if str(images.device) != self._program_device:
            self._retarget_operations(images.device)
        if self.min_batch_size <= len(images) <= self.max_batch_size:
            return self.program(images)
        # A chunk below the minimum batch size is padded with repeats of its own images.
        padded_chunks = (
            chunk[torch.arange(max(len(chunk), self.min_batch_size)) % len(chunk)]
            for chunk in images.split(self.max_batch_size)
        )
        return tree_map(lambda *outputs: torch.cat(outputs)[: len(images)], *map(self.program, padded_chunks))

    def _retarget_operations(self, device: torch.device) -> None:
        """Set the graph's constants and device arguments to `device`. `Module.to` moves only parameters and buffers."""

        for module in self.program.modules():
            for name, value in vars(module).items():
                if isinstance(value, Tensor):
                    vars(module)[name] = value.to(device)
            if isinstance(module, torch.fx.GraphModule):
                for node in module.graph.nodes:
                    node.args = tuple(device if isinstance(value, torch.device) else value for value in node.args)
                    node.kwargs = {name: device if name == "device" else value for name, value in node.kwargs.items()}
                module.recompile()
        self._program_device = str(device)


def _load_on_cpu(path: Path) -> torch.export.ExportedProgram:
    """Load `path` on the CPU. `torch.export.load` has no map_location, and fails without the export's device."""
    cpu = torch.device("cpu")
    with (
        patch("torch._export.serde.serialize.deserialize_device", return_value=cpu),
        patch("torch.export.pt2_archive._package.deserialize_device", return_value=cpu),
        patch("torch.load", partial(torch.load, map_location=cpu)),
    ):
        return torch.export.load(path)


def add_dequantized_surrogate(model: nn.Module) -> nn.Module:
    """Give `model` the gradients of a floating-point copy if it has dynamically quantized linear layers.

    Those integer layers have no derivative.
    """
    layer_names = [name for name, layer in model.named_modules() if _is_dynamic_linear(layer)]
    if not layer_names:
        return model
    surrogate = nn.Sequential(copy.deepcopy(model))
    for name in layer_names:
        weight, bias = model.get_submodule(name)._weight_bias()  # type: ignore[operator]
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None)
        layer.load_state_dict({"weight": weight.dequantize()} | ({} if bias is None else {"bias": bias}))
        surrogate.set_submodule(f"0.{name}".rstrip("."), layer)
    return WithSurrogate(_PerImageModel(model), surrogate)


class _PerImageModel(nn.Module):
    """Runs `model` on one image at a time, because dynamic quantization takes its scale from the whole batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self.model(image) for image in images.split(1)])


def _is_dynamic_linear(layer: nn.Module) -> bool:
    return type(layer).__module__ == "torch.ao.nn.quantized.dynamic.modules.linear"
