"""Hashes in-memory Python objects: loaded bytecode, and the globals, closures and attributes that it reads.

Source files do not show a configuration that was read at import, an environment variable, a notebook cell, or a
module that was edited and not reloaded.
"""

import dis
import hashlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from epsbench.core.files import compute_digest
from epsbench.core.user_code.locations import BUILT_IN_PACKAGES, get_package, is_library_file

_SCALAR_TYPES = (Number, str, bytes, PurePath, Enum, range, slice, np.generic, torch.dtype, type(None))
_MAX_DEPTH = 60


def get_tensor_bytes(tensor: Tensor) -> memoryview:
    """Return the values of `tensor` in row-major order, whatever its device and memory layout."""
    values = tensor.detach().cpu()
    values = values.dequantize() if values.is_quantized else values.to_dense()
    return values.contiguous().view(-1).view(torch.uint8).numpy().data


def compute_value_digest(value: Any, excluded: Iterable[Any] = ()) -> str:
    """Hash `value` and the user's code and data that it refers to, except the objects in `excluded`."""
    return compute_digest(_ValueDescriber(excluded).describe_value(value, 0))


def list_global_names(code: CodeType) -> set[str]:
    """Return the names of the global variables that `code` and the functions nested in it read."""
    instructions = (instruction for nested in _walk_code(code) for instruction in dis.get_instructions(nested))
    return {instruction.argval for instruction in instructions if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def is_user_defined(definition: type | FunctionType | ModuleType) -> bool:
    """Return whether `definition` belongs neither to epsbench nor to an installed library."""
    if isinstance(definition, FunctionType):
        package = get_package(definition.__globals__.get("__name__"))
        return package not in BUILT_IN_PACKAGES and not is_library_file(definition.__code__.co_filename)
    name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
    if name == "__main__":  # Its file may be that of a launcher, such as a notebook's kernel or a debugger.
        return True
    if get_package(name) in (*BUILT_IN_PACKAGES, "torch") or get_package(name) in sys.stdlib_module_names:
        return False
    module = definition if isinstance(definition, ModuleType) else sys.modules.get(name)
    file_name = vars(module).get("__file__") if module else None
    return not (file_name and is_library_file(file_name))


class _ValueDescriber:
    """Converts an object graph to JSON values that are the same in every process."""

    def __init__(self, excluded: Iterable[Any]) -> None:
        # Maps an object's id to (visit index, object). The reference prevents the reuse of a temporary object's id.
        self._visited: dict[int, tuple[int, Any]] = {id(value): (-1, value) for value in excluded}

    def describe_value(self, value: Any, depth: int, attribute_names: Iterable[str] = ()) -> Any:
        """Return `value` as JSON values. For a module, include only `attribute_names`, which the caller's code uses."""
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if isinstance(value, ModuleType):
            if not is_user_defined(value) or depth > _MAX_DEPTH:
                return "module"
            variables = vars(value)
            return [
                (name, self.describe_value(variables[name], depth + 1, set(attribute_names) - {name}))
                for name in sorted(variables.keys() & set(attribute_names))
            ]
        if not isinstance(value, tuple | frozenset):  # Whether equal constants are one object varies by process.
            if id(value) in self._visited or depth > _MAX_DEPTH:
                return self._visited.get(id(value), (-1,))[0]
            self._visited[id(value)] = len(self._visited), value
        if isinstance(value, FunctionType):
            return self._describe_function(value, depth + 1)
        if isinstance(value, set | frozenset):
            return sorted(compute_digest(_ValueDescriber(()).describe_value(item, depth + 1)) for item in value)
        if type(value) in (Tensor, nn.Parameter) and not value.is_meta:
            return str(value.dtype), list(value.shape), hashlib.sha256(get_tensor_bytes(value)).hexdigest()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        return [self.describe_value(part, depth + 1) for part in _list_parts(value)]

    def _describe_function(self, function: FunctionType, depth: int) -> Any:
        wrapped = self.describe_value(vars(function).get("__wrapped__"), depth)
        if not is_user_defined(function):
            return function.__qualname__, wrapped
        used_names = {name for code in _walk_code(function.__code__) for name in code.co_names}
        global_names = sorted(function.__globals__.keys() & list_global_names(function.__code__))
        referenced = [function.__globals__[name] for name in global_names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                referenced.append(cell.cell_contents)
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__, *referenced]
        return [wrapped, *(self.describe_value(part, depth, used_names) for part in parts)]


def _list_parts(value: Any) -> list[Any]:
    """Return the objects that determine the behavior of `value`."""
    if isinstance(value, list | tuple):
        return list(value)
    if value is os.environ:
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, CodeType):
        uses_environment = not {"environ", "getenv"}.isdisjoint(value.co_names)
        variables = [os.environ.get(name) for name in value.co_consts if uses_environment and isinstance(name, str)]
        return [value.co_code, value.co_names, value.co_consts, variables]
    if isinstance(value, type):
        if not is_user_defined(value):
            return [value.__name__]
        members = {name: member for name, member in vars(value).items() if _is_class_member(name, member)}
        return [value.__name__, value.__bases__, members]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        # The keys of a hook table are counters that depend on what else the process has registered.
        hooks = [list(table.values()) for name, table in attributes.items() if _is_hook_table(name, table)]
        state = {
            name: item for name, item in attributes.items() if name != "training" and not _is_hook_table(name, item)
        }
        return [type(value), hooks, state]
    # Other objects of the standard library and of torch, such as loggers and graphs, hold process-specific state.
    is_opaque = get_package(type(value).__module__) in (*sys.stdlib_module_names, "torch")
    if isinstance(value, Namespace | SimpleNamespace) or not is_opaque:
        return [type(value), attributes]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [type(value), attributes.get("__wrapped__"), attributes.get("func")]  # For functools' wrappers.


def _is_hook_table(name: str, value: Any) -> bool:
    return name.startswith("_") and "_hooks" in name and isinstance(value, dict)


def _is_class_member(name: str, member: Any) -> bool:
    """Return False for the entries that Python, abc and pydantic add to a class."""
    if name.startswith("__"):
        return isinstance(member, FunctionType) and not name.startswith("__annotate")
    return name != "_abc_impl"
