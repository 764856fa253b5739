"""Reads safetensors and `torch.save` files without executing any code that their pickles reference."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.torch
import torch

from epsbench.core.errors import InputError, format_exception

_TENSOR_REBUILD_FUNCTIONS = {
    f"_rebuild_{kind}" for kind in ("tensor", "tensor_v2", "tensor_v3", "parameter", "qtensor", "sparse_tensor")
}
# No module that a pickle references is imported. These names only decide whether to reject the file as malicious.
_UNSAFE_MODULES = {"ctypes", "importlib", "nt", "os", "posix", "pty", "runpy", "shutil", "socket", "subprocess", "sys"}
_UNSAFE_BUILTINS = {"__import__", "compile", "eval", "exec", "open"}


class Placeholder(dict[Any, Any]):
    """Replaces a pickled object that is not a tensor or a plain container. It stores its arguments and state."""

    type_name: ClassVar[str]
    dump_patches = False
    """torch reads this attribute from each module's class when it loads the format from before torch 1.6."""
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state = arguments, None
        return self

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any, **keywords: Any) -> Self:
        return type(self)(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append

    def extend(self, items: list[Any]) -> None:
        self.update(enumerate(items, len(self)))

    @property
    def is_module(self) -> bool:
        return isinstance(self.state, dict) and "_parameters" in self.state

    def convert_to_tensor(self) -> torch.Tensor | None:
        """Return the values of a pickled NumPy array of numbers, or None for any other object."""
        match self.state:
            case (
                _,
                tuple(shape),
                Placeholder(arguments=(str(dtype), *_), state=(_, str(byte_order), *_)),
                is_fortran,
                bytes(data),
            ) if re.fullmatch(r"[fiu][1248]", dtype):
                array = np.frombuffer(data, byte_order + dtype).reshape(shape, order="F" if is_fortran else "C")
                return torch.from_numpy(array.astype(dtype))
        return None


def is_torch_file(path: Path) -> bool:
    """Return whether `torch.save` or safetensors wrote the file at `path`."""
    with path.open("rb") as file:
        header = file.read(64)
    if header.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    return _is_safetensors(header) or _is_legacy_format(header)


def read_torch_file(path: Path) -> Any:
    """Return the contents of `path`, with a `Placeholder` for each object other than tensors and plain containers."""
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    with path.open("rb") as file:
        header = file.read(265)  # Up to the end of a tar archive's magic number.
    if not _is_safetensors(header) and re.match(rb"(\xef\xbb\xbf)?\s*<", header[:64]):
        raise InputError(f"{path} is a web page, not a weights file; its download failed, so download it again")
    if header.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a weights file; run `git lfs pull`")
    try:
        if _is_safetensors(header):
            return safetensors.torch.load(path.read_bytes())
        _check_container(path, header)
        restricted_pickle = SimpleNamespace(
            __name__="restricted_pickle",
            Unpickler=_RestrictedUnpickler,
            load=lambda file, **options: _RestrictedUnpickler(file, **options).load(),
        )
        with path.open("rb") as file, torch.sparse.check_sparse_tensor_invariants(), warnings.catch_warnings():
            # torch looks up the source code of each pickled module's class, and a placeholder has none.
            warnings.filterwarnings("ignore", "Couldn't retrieve source code|source code of class")
            # weights_only=True would reject the whole file for one harmless object, such as a configuration.
            return torch.serialization.load(file, "cpu", restricted_pickle, weights_only=False)
    except _UnsafeGlobalError as error:
        raise InputError(
            f"{path} contains a pickled {error}, and loading that could run code. Save `model.state_dict()` instead"
        ) from None
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} is corrupt, truncated or not a weights file ({format_exception(error)})") from error


def _is_safetensors(header: bytes) -> bool:
    return header[8:9] == b"{"


def _is_legacy_format(header: bytes) -> bool:
    """Return whether `header` starts with the pickled magic number of the format from before torch 1.6."""
    return header.startswith(b"\x80") and torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in header[:32]


def _check_container(path: Path, header: bytes) -> None:
    """Reject the containers that `torch.load` would pass to a loader other than `_RestrictedUnpickler`."""
    if header.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise InputError(
                    f"{path} is a TorchScript program, not weights. Save `model.state_dict()` instead, or pass a "
                    "torch.export file as --model FILE.pt2"
                )
    elif not _is_legacy_format(header) or b"ustar" in header[257:265]:
        raise InputError(f"{path} is corrupt or truncated, or was not written by torch.save or safetensors")


class _UnsafeGlobalError(pickle.UnpicklingError):
    """A pickle references a function that could run arbitrary code. The message is the function's name."""


class _ReadOnlyFunction:
    """Wraps a function so that a pickle can call it but cannot set its attributes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError("the file sets attributes on a function")


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only tensor constructors and plain containers. torch itself resolves the storage types."""

    def find_class(self, module: str, name: str) -> Any:
        is_builtin = module in ("builtins", "__builtin__")
        if module.partition(".")[0] in _UNSAFE_MODULES or (is_builtin and name in _UNSAFE_BUILTINS):
            raise _UnsafeGlobalError(f"{module}.{name}")
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype | torch.qscheme):
            return vars(torch)[name]
        if module == "torch._utils" and name in _TENSOR_REBUILD_FUNCTIONS:
            return _ReadOnlyFunction(getattr(torch._utils, name))
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", "Size":
                return torch.Size
            case "torch.storage", "UntypedStorage":
                return torch.serialization.StorageType("ByteStorage")
            case "torch.serialization", "_get_layout":
                return _ReadOnlyFunction(torch.serialization._get_layout)
            case "torch._utils", "_rebuild_parameter_with_state":
                return _ReadOnlyFunction(lambda data, *_: data)
            case "torch._tensor", "_rebuild_from_type_v2":
                return _ReadOnlyFunction(lambda build, _type, arguments, _state: build(*arguments))
            case "_codecs", "encode":
                return _ReadOnlyFunction(lambda text, _encoding: text.encode("latin-1"))
        return type("Placeholder", (Placeholder,), {"type_name": f"{module}.{name}"})
