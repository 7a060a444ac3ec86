"""Digests of arrays, live objects, source code and directories, for cache keys."""

__lazy_modules__ = ["importlib.metadata"]

import copyreg
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, type(...))
_BLOCK_ROWS = 4096


def hash_arrays(*arrays: np.ndarray) -> str:
    """Return a digest of the shapes, dtypes and values of arrays."""
    digest = xxhash.xxh3_128()
    for array in map(np.atleast_1d, arrays):
        digest.update(f"{array.shape}{array.dtype}".encode())
        for start in range(0, len(array), _BLOCK_ROWS):
            digest.update(np.ascontiguousarray(array[start : start + _BLOCK_ROWS]).data)
    return digest.hexdigest()


def hash_object(value: Any, code_only: bool = False) -> str | None:
    """Return a digest of an object's data and code, or None if part of it cannot be inspected.

    It covers attributes, tensors, hooks and closures, and the globals that code outside the
    installed libraries reads. With ``code_only``, it covers functions, classes and constants.
    """
    hasher = _ObjectHasher(code_only)
    try:
        hasher.add_value(value)
    except (TypeError, RuntimeError):  # not picklable, or nested too deeply
        return None
    return hasher.digest.hexdigest()


def hash_files(root: Path, paths: Iterable[Path]) -> str:
    """Return a digest of the contents of files, and of their paths relative to ``root``."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, paths)):
        digest.update(bytes(path.relative_to(root)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


@cache
def hash_package(*patterns: str) -> str:
    """Return a digest of the package's files that match these globs; by default, of all."""
    paths = {path for pattern in patterns or ["**/*"] for path in _PACKAGE_DIRECTORY.glob(pattern)}
    excluded = {"__pycache__", "_book"}
    sources = (p for p in paths if excluded.isdisjoint(p.relative_to(_PACKAGE_DIRECTORY).parts))
    return hash_files(_PACKAGE_DIRECTORY, sources)


def hash_environment() -> str:
    """Return a digest of the package's files, and of the versions of everything installed."""
    versions = sorted(f"{package.name}=={package.version}" for package in distributions())
    return hashlib.sha256(f"{hash_package()}{versions}".encode()).hexdigest()


def hash_file_metadata(paths: Iterable[Path], excluded: Iterable[Path] = ()) -> str:
    """Return a digest of the names, sizes and timestamps of the files under ``paths``.

    Reading every image of a dataset would take too long. Hidden entries are skipped.
    """
    visited, digest = {path.resolve() for path in excluded}, hashlib.sha256()

    def iter_files(path: Path) -> Iterator[Path]:
        if path.is_file():
            yield path
        elif path.is_dir() and (resolved := path.resolve()) not in visited:
            visited.add(resolved)
            for name in sorted(os.listdir(path)):
                if not name.startswith((".", "__pycache__")):
                    yield from iter_files(path / name)

    for file in (file for path in paths for file in iter_files(path)):
        status = file.stat()
        digest.update(repr((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()


class _ObjectHasher:
    def __init__(self, code_only: bool) -> None:
        self.digest, self._code_only = xxhash.xxh3_128(), code_only
        # The values are kept, so that no id is reused during the traversal.
        self._visited: dict[int, tuple[int, Any]] = {}

    def add_value(self, value: Any) -> None:
        if type(value) in _SCALAR_TYPES:
            self.digest.update(f"{value!a};".encode())
        elif type(value) in (tuple, list):
            self._add_all(f"{type(value).__name__} {len(value)}", *value)
        elif type(value) in (set, frozenset):  # their order differs between processes
            self._add_all("set", *sorted(value, key=repr))
        elif id(value) in self._visited:
            self._add_all("reference", self._visited[id(value)][0])
        else:
            self._visited[id(value)] = len(self._visited), value
            self._add_object(value)

    def _add_all(self, *values: Any) -> None:
        for value in values:
            self.add_value(value)

    def _add_object(self, value: Any) -> None:
        torch = sys.modules.get("torch")
        if isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, CodeType):
            self._add_all(value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, MethodType):
            self._add_all(value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod):
            self.add_value(value.__func__)
        elif isinstance(value, property):
            self.add_value(value.fget)
        elif isinstance(value, ModuleType):
            self.add_value(value.__name__)
        elif self._code_only:
            self.add_value(type(value))
        elif torch and isinstance(value, torch.Tensor):
            tensor = value.detach().cpu()
            # In memory order, so that a channels-last weight needs no copy.
            axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
            content = tensor.permute(axes).contiguous().view(-1).view(torch.uint8).numpy()
            self._add_all(str(tensor.dtype), tuple(tensor.shape), axes)
            self.digest.update(content.data)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.add_value(hash_arrays(value))
        elif torch and isinstance(value, torch.nn.Module):
            self._add_all(type(value), *(item for item in vars(value).items() if _is_set(item[1])))
        elif type(value) is dict:
            self._add_all("dict", len(value), *value.items())
        else:
            reduce = copyreg.dispatch_table.get(type(value))
            parts = reduce(value) if reduce else value.__reduce_ex__(4)
            parts = [parts, getattr(value, "__wrapped__", None)] if type(parts) is str else parts
            self._add_all(*([*part] if isinstance(part, Iterator) else part for part in parts))

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        self._add_all(code, function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                if callable(cell.cell_contents) or not self._code_only:
                    self.add_value(cell.cell_contents)
        if _is_library_file(code.co_filename):
            return
        names = list(_iter_names(code))
        for value in (function.__globals__[name] for name in names if name in function.__globals__):
            self.add_value(value)
            if isinstance(value, ModuleType) and not _is_library_module(value):
                self._add_all(*(vars(value).get(name) for name in names))

    def _add_class(self, cls: type) -> None:
        self.add_value(cls.__qualname__)
        for base in cls.__mro__:
            is_library = _is_library_module(sys.modules.get(base.__module__))
            for name, member in list(vars(base).items()):
                if name == "__call__" or name.startswith("forward"):
                    self._add_all(name, member if isinstance(member, FunctionType) else None)
                elif not is_library and not name.startswith(("__", "_abc_")):
                    self._add_all(name, member)


def _is_set(value: Any) -> bool:
    """Return False for an empty container, such as a module's unused hook dictionaries."""
    return not isinstance(value, dict | set) or bool(value)


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)


def _is_library_module(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    return _is_library_file(getattr(module, "__file__", None) or "<frozen>")


def _is_library_file(path: str) -> bool:
    """Return whether code is installed or is this package's, which ``hash_package`` covers."""
    return path.startswith((*_LIBRARY_DIRECTORIES, f"{_PACKAGE_DIRECTORY}{os.sep}", "<frozen"))
