"""Imports the libraries that only some runs need."""

from importlib import import_module
from types import ModuleType
from unittest.mock import patch

from epsbench.core.errors import InputError


def import_optional(module_name: str, extra: str | None = None) -> ModuleType:
    """Import `module_name`, or raise an InputError that names the extra to install."""
    extra = extra or module_name.partition(".")[0]
    try:
        # robustbench pins timm to 1.0.9, whose modules use two TorchScript decorators that torch has removed.
        with patch.multiple("torch.jit", create=True, interface=_return_unchanged, script=_return_unchanged):
            return import_module(module_name)
    except ImportError as error:
        raise InputError(
            f'importing {module_name} failed ({error}); run pip install ".[{extra}]" in the repository root'
        ) from error


def _return_unchanged[T](definition: T) -> T:
    return definition
