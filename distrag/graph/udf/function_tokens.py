"""Hash users' functions and objects, with equal results in every process.

A resumed write relies on that. Dask's own tokens differ between processes for a script's classes
and for sets, and change when a function moves within its file. They also miss an edit to a function
that can be imported by name.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import io
import itertools
import math
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from distrag import _version
from distrag.device import is_array, to_host
from distrag.graph.runtime.tokens import token_of
from distrag.graph.udf.random_streams import Generator
from distrag.store.folders.base import random_id

_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    "<frozen",
    f"{Path(_version.__file__).parent}{os.sep}",  # distrag itself, which may be a checkout
)
# Class members that Python adds, and that do not affect behaviour.
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__dataclass_fields__", "__dataclass_params__"),
}
_SAMPLED_ELEMENTS = 1 << 20
_PLAIN_TYPES = frozenset({str, bytes, int, float, bool, type(None)})


class Description(NamedTuple):
    """What `describe` finds in a value."""

    digest: bytes
    size: int
    """The number of bytes that were hashed for it."""
    generators: list[Generator]
    """The random generators inside it, if it was described with `to_watch`."""
    has_open_file: bool


def fingerprint(value: Any) -> str:
    """Hash a value and the code that it would run. If that fails, return a random token."""
    description = describe(value)
    return random_id() if description is None else description.digest.hex()


def describe(value: Any, *, to_watch: bool = False) -> Description | None:
    """Hash a value, or return None if that cannot be done.

    `to_watch` gives a cheaper hash, for noticing whether the value changes. It samples very large
    arrays. It lists random generators but ignores their state, which changes with every draw.
    """
    describer = _Describer(file := io.BytesIO(), to_watch)
    try:
        describer.dump(value)
    except Exception:  # Pickling runs the objects' own code, which may raise anything.
        return None
    digest, size = hashlib.sha256(file.getbuffer()).digest(), file.tell() + describer.array_bytes
    return Description(digest, size, describer.generators, describer.has_open_file)


def is_flat(value: Any) -> bool:
    """Tell whether a value is a list, a tuple or a dict of only numbers and text."""
    if type(value) is dict:
        return _PLAIN_TYPES.issuperset(map(type, itertools.chain(value, value.values())))
    return type(value) in (list, tuple) and _PLAIN_TYPES.issuperset(map(type, value))


def is_users_code(value: FunctionType | type | ModuleType) -> bool:
    """Tell whether code is the user's, and not part of Python, an installed library or distrag."""
    if isinstance(value, FunctionType):
        return not value.__code__.co_filename.startswith(_LIBRARIES)
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None) or ""
    return file.endswith(".py") and not file.startswith(_LIBRARIES)


def unwrapped(value: Any) -> Any:
    """Return the function inside Numba's ``njit`` or `functools.cache`, or else the value."""
    is_wrapper = type(value).__name__ in ("CPUDispatcher", "_lru_cache_wrapper")
    return value.__wrapped__ if is_wrapper else value


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals that code reads, and all names in it, with those of inner functions."""
    loads = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    global_names, all_names = [step.argval for step in loads], list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_names = names_in(constant)
            global_names += inner_globals
            all_names += inner_names
    return tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(all_names))


class _Describer(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler whose output is only hashed. It substitutes whatever differs between processes."""

    def __init__(self, file: io.BytesIO, to_watch: bool) -> None:
        super().__init__(file)
        self.array_bytes, self.generators = 0, list[Generator]()
        self._to_watch, self.has_open_file = to_watch, False
        self._seen: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # Pickle would tell equal strings from identical ones.
            return value.encode(errors="surrogatepass")
        if isinstance(value, bytes | int | float | None):
            return None
        if is_flat(value):  # One call, since a lookup table may have millions of entries.
            return repr(value).encode()
        self.has_open_file |= is_open_for_reading(value)
        if self._to_watch and isinstance(value, Generator):
            self.generators.append(value)
            return "generator"
        if isinstance(value, FunctionType | type | set | frozenset) or _is_numeric_array(value):
            if id(value) in self._seen:  # These may refer to themselves, or be costly to hash.
                return "again", self._seen[id(value)][0]
            self._seen[id(value)] = len(self._seen), value
            return self._array_parts(value) if _is_numeric_array(value) else _parts_of(value)
        if isinstance(value, CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            text = value.co_code, value.co_exceptiontable, value.co_consts
            return *counts, *text, value.co_names, value.co_varnames
        if isinstance(value, ModuleType):
            return value.__name__
        if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
            matrix = value.tocsr(copy=True)
            matrix.sum_duplicates()  # Some of SciPy's methods do this in place as they read.
            return type(value), matrix.shape, matrix.data, matrix.indices, matrix.indptr
        if hasattr(type(value), "__dask_tokenize__"):
            return token_of(value)
        if isinstance(value, functools.cached_property):  # It holds a lock.
            return value.func
        if unwrapped(value) is not value:
            return unwrapped(value), getattr(value, "targetoptions", None)
        return None

    def _array_parts(self, array: Any) -> tuple[Any, ...]:
        """Return the shape, type and content of an array. A tensor's pickle holds an address."""
        size = math.prod(array.shape)
        step = max(size // _SAMPLED_ELEMENTS, 1) if self._to_watch else 1
        while math.gcd(step, size) > 1:  # Otherwise the sample would miss whole columns.
            step += 1
        if is_array(array):
            elements = array.flat[::step] if step > 1 else array
            elements = elements if isinstance(array, np.ndarray) else to_host(elements)
        else:
            flat = array.detach().reshape(-1)[::step].cpu().contiguous()
            elements = flat.view(sys.modules["torch"].uint8).numpy()
        self.array_bytes += elements.nbytes
        return tuple(array.shape), repr(array.dtype), token_of(elements)

    def reducer_override(self, value: Any) -> Any:
        reduce = self.dispatch_table.get(type(value))
        try:
            return reduce(value) if reduce else value.__reduce_ex__(self.proto)
        except Exception:  # A lock or an open file is described by its type alone.
            return str, (type(value).__name__,)


def is_open_for_reading(value: Any) -> bool:
    """Tell whether a value is an open file that has a position, and can be read."""
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable()
    return type(value).__name__ in ("SoundFile", "mmap")


def _is_numeric_array(value: Any) -> bool:
    """Tell whether a value is an array of NumPy, CuPy or PyTorch that holds no objects."""
    if is_array(value):
        return not value.dtype.hasobject
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _parts_of(value: FunctionType | type | set[Any] | frozenset[Any]) -> Any:
    """Return what determines the behaviour of a function or a class, or the members of a set."""
    if isinstance(value, set | frozenset):
        return type(value), sorted(value, key=repr)
    name = value.__module__, value.__qualname__
    if isinstance(value, type):
        if not is_users_code(value):
            return name
        members = {name: item for name, item in vars(value).items() if name not in _BOOKKEEPING}
        return name, value.__bases__, members
    cells = []
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cells.append(cell.cell_contents)
    defaults = value.__defaults__, value.__kwdefaults__
    return name, value.__code__, cells, defaults, _globals_of(value) if is_users_code(value) else {}


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Return the globals that a function reads, and what it names in the user's other modules."""
    global_names, all_names = names_in(function.__code__)
    used = {
        name: function.__globals__[name] for name in global_names if name in function.__globals__
    }
    for name, module in list(used.items()):
        if isinstance(module, ModuleType) and is_users_code(module):
            used |= {f"{name}.{key}": vars(module)[key] for key in all_names if key in vars(module)}
    return used
