"""Tokens of users' functions and objects, which are equal across processes.

Dask's own are not, for a script's classes, for sets, or once a function has moved in its file. And
they miss an edit to a function that it knows by name.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import io
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from distrag.graph.tokens import token_of
from distrag.store.folder import random_id

_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    "<frozen",
    f"{Path(__file__).parents[1]}{os.sep}",
)
_CONSTANTS = (str, bytes, int, float, type(None))
_DATA = dict, list, tuple, set, frozenset, complex, enum.Enum, Path, np.ndarray, np.generic
# Numba's holds a random id, and the other a name.
_WRAPPERS = ("CPUDispatcher", "_lru_cache_wrapper")
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__dataclass_fields__", "__dataclass_params__"),
}


def fingerprint(value: Any) -> str:
    """Hash a value with the code that it would run."""
    return _hashed(value, depth=0)


def _hashed(value: Any, depth: int) -> str:
    try:
        _Describer(description := io.BytesIO(), depth).dump(value)
    except Exception:  # an object may refuse to be pickled with any error
        return random_id()  # it will count as new each time
    return hashlib.sha256(description.getbuffer()).hexdigest()


class _Describer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a description of whatever would differ by process. The result is never loaded.

    At a `depth` above 0 it only orders the members of a set, and so stops short of whatever may
    lead back to that set.
    """

    def __init__(self, file: io.BytesIO, depth: int) -> None:
        super().__init__(file)
        self._depth, self._seen = depth, dict[Any, int]()
        self._hash_of = functools.cache(_hash_of_module)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # a copy, since a pickle tells equal strings from identical ones
            return value.encode(errors="surrogatepass")
        if isinstance(value, _CONSTANTS):
            return None
        if isinstance(value, FunctionType | type):
            if self._depth:
                return value.__module__, value.__qualname__, getattr(value, "__code__", None)
            if value in self._seen:
                return "again", self._seen[value]
            self._seen[value] = len(self._seen)
            describe = _of_class if isinstance(value, type) else _of_function
            source = self._hash_of(value.__module__)
            return value.__module__, value.__qualname__, source, describe(value)
        if isinstance(value, CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            text = value.co_code, value.co_exceptiontable, value.co_consts
            return *counts, *text, value.co_names, value.co_varnames
        if isinstance(value, ModuleType):
            return value.__name__, self._hash_of(value.__name__)
        if isinstance(value, set | frozenset):
            order = functools.partial(_hashed, depth=self._depth + 1)
            return type(value), sorted(value, key=order) if self._depth < 2 else len(value)
        # Dask's token joins an array's strings with hyphens, and has only the bytes of a memmap.
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.shape, repr(value.dtype), token_of(value)
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # whose pickle holds an address
            flat = value.detach().cpu().contiguous().reshape(-1)
            return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
        if hasattr(type(value), "__dask_tokenize__"):
            return token_of(value)
        if isinstance(value, functools.cached_property):  # which holds a lock
            return value.func
        if type(value).__name__ in _WRAPPERS:
            return value.__wrapped__, getattr(value, "targetoptions", None)
        return None


def _of_function(function: Any) -> Any:
    known = function.__globals__
    used = {name: known[name] for name in _names_in(function.__code__) if name in known}
    is_installed = function.__code__.co_filename.startswith(_LIBRARIES)
    if is_installed and _travels_by_name(function):
        # Its other globals lead through a whole library.
        used = {
            name: value
            for name, value in used.items()
            if isinstance(value, _CONSTANTS) or getattr(value, "__globals__", None) is known
        }
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = function.__defaults__, function.__kwdefaults__
    return function.__code__, used, cells, defaults, vars(function)


def _travels_by_name(value: Any) -> bool:
    found = sys.modules.get(module := value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return found is value and not {module, module.partition(".")[0]} & by_value


def _of_class(kind: Any) -> Any:
    if kind.__module__ == "builtins":
        return None
    members = {name: own for name, own in vars(kind).items() if name not in _BOOKKEEPING}
    if not _travels_by_name(kind):
        return kind.__bases__, members
    known = vars(sys.modules[kind.__module__])
    if not (file := known.get("__file__") or "").endswith(".py") or file.startswith(_LIBRARIES):
        return None
    # Its module's hash covers its text. Locks and private caches would differ in each process.
    methods = map(_function_in, members.values())
    codes = (own.__code__ for own in methods if getattr(own, "__globals__", None) is known)
    used = {name: known[name] for code in codes for name in _names_in(code) if name in known}
    return (
        kind.__bases__,
        {name: own for name, own in members.items() if _is_setting(name, own)},
        {name: own for name, own in used.items() if _is_code_or_data(own)},
    )


def _function_in(member: Any) -> Any:
    """Look inside a property or a decorator."""
    return inspect.unwrap(getattr(member, "fget", None) or getattr(member, "func", member))


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, _CONSTANTS if name.startswith("_") else (*_CONSTANTS, *_DATA))


def _is_code_or_data(value: Any) -> bool:
    kinds = FunctionType, type, ModuleType, *_DATA, *_CONSTANTS
    return isinstance(value, kinds) or type(value).__name__ in _WRAPPERS


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _hash_of_module(name: str) -> str | None:
    path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    if name == "__main__" or not (path.suffix == ".py" and path.is_file()):
        return None
    return hashlib.sha256(path.read_bytes()).hexdigest()
