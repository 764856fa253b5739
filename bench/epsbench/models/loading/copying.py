"""Copies the user's model, so that evaluation can change the copy's mode, device and weights."""

import copy
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from epsbench.core.user_code.value_hashing import is_user_defined, list_global_names


class WithCapturedModules(nn.Module):
    """Registers the `captured` modules, which `model` calls through closures or globals, as submodules.

    They then follow the model's mode, device and dtype. Stored fingerprints hash this class's name and attributes.
    """

    def __init__(self, model: nn.Module, captured: list[nn.Module]) -> None:
        super().__init__()
        self.model, self.captured = model, nn.ModuleList(captured)

    def forward(self, images: Tensor) -> Any:
        return self.model(images)


def copy_model(model: nn.Module) -> tuple[nn.Module, list[nn.Module]]:
    """Return a deep copy of `model`, and copies of the other modules that its functions refer to.

    `copy.deepcopy` shares functions, so a patched `forward` or a hook would still call the original modules.
    """
    # `copy.deepcopy` rejects a non-leaf tensor, such as a cached activation, so the memo supplies detached copies.
    tensors = (value for layer in model.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    copier = _ModuleCopier({id(tensor): tensor.detach().clone() for tensor in tensors})
    module_copy = copier.copy_module(model)
    submodules = set(module_copy.modules())
    return module_copy, [module for module in copier.root_modules if module not in submodules]


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return `model` without DataParallel, DistributedDataParallel and torch.compile wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    return unwrap_model(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


class _ModuleCopier:
    """Deep-copies modules, and rebinds their functions and hooks to the copies. `memo` is that of `deepcopy`."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self.root_modules: list[nn.Module] = []
        self._memo = memo
        self._rebound_functions: dict[FunctionType, FunctionType] = {}
        self._rebound_modules: set[nn.Module] = set()

    def copy_module(self, module: nn.Module) -> nn.Module:
        module_copy = copy.deepcopy(module, self._memo)
        if module_copy not in self._rebound_modules:
            self.root_modules.append(module_copy)
            layers = [layer for layer in module_copy.modules() if layer not in self._rebound_modules]
            self._rebound_modules.update(layers)
            for layer in layers:
                self._rebind_layer(layer)
        return module_copy

    def _rebind_layer(self, layer: nn.Module) -> None:
        for namespace in (vars(layer), layer._forward_pre_hooks, layer._forward_hooks):
            for name, value in list(namespace.items()):
                if isinstance(value, FunctionType):
                    namespace[name] = self._rebind_function(value)  # type: ignore[index]
                elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
                    namespace[name] = MethodType(self._rebind_function(value.__func__), value.__self__)  # type: ignore[index]
        forward = type(layer).forward
        if "forward" not in vars(layer) and isinstance(forward, FunctionType):
            rebound = self._rebind_function(forward)
            if rebound is not forward:
                vars(layer)["forward"] = MethodType(rebound, layer)

    def _replace_value(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self.copy_module(value)
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(self._replace_value(value.__func__), self.copy_module(value.__self__))
        if isinstance(value, FunctionType):
            return self._rebind_function(value)
        return self._memo.get(id(value), value) if isinstance(value, Tensor) else value

    def _rebind_function(self, function: FunctionType) -> FunctionType:
        """Return `function`, or a copy of it whose closure, defaults and globals hold the copied modules."""
        if function in self._rebound_functions:
            return self._rebound_functions[function]
        self._rebound_functions[function] = function  # This entry ends the recursion if the function refers to itself.
        global_names = list_global_names(function.__code__) if is_user_defined(function) else set()
        values: dict[Any, Any] = {
            name: function.__globals__[name] for name in function.__globals__.keys() & global_names
        }
        cells, defaults = function.__closure__ or (), function.__defaults__ or ()
        for index, cell in enumerate(cells):
            with suppress(ValueError):  # The variable is not assigned yet.
                values["cell", index] = cell.cell_contents
        values |= {("default", index): value for index, value in enumerate(defaults)}
        replacements = {key: new for key, old in values.items() if (new := self._replace_value(old)) is not old}
        if replacements:
            rebound = FunctionType(
                function.__code__,
                function.__globals__ | {name: replacements[name] for name in replacements.keys() & global_names},
                function.__name__,
                tuple(replacements.get(("default", index), value) for index, value in enumerate(defaults)) or None,
                tuple(
                    CellType(replacements["cell", index]) if ("cell", index) in replacements else cell
                    for index, cell in enumerate(cells)
                ),
            )
            rebound.__kwdefaults__ = function.__kwdefaults__
            self._rebound_functions[function] = rebound
        return self._rebound_functions[function]
