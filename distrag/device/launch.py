"""Compiling CUDA kernels on first use, and launching them with checked arguments.

CuPy passes whatever bytes it is given. The launcher therefore reads each kernel's parameter list
from its source, takes arguments by name, and holds them to the declared types. A ``void*`` takes
any array, and a struct takes an object of a class of its name that has ``as_struct``.
"""

from __future__ import annotations

import functools
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device.placement import device_of

# Contraction is off so that a value never depends on which instance of a template computed it.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")

_INTEGERS = {"int8": "signed char", "int16": "short", "int64": "long long"} | {
    f"uint{bits}": f"unsigned {name}"
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
}
_C_TYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in ("bool", *_INTEGERS)},
    "int": np.dtype("int32"),
    "float": np.dtype("float32"),
    "double": np.dtype("float64"),
    "double2": np.dtype("complex128"),
}
_C_NAMES = {dtype: name for name, dtype in _C_TYPES.items()}
_PRELUDE = "".join(f"using {alias} = {name};\n" for alias, name in _INTEGERS.items())
_PARAMETER = re.compile(r"(?:const )?(\w+)(\*)?(?: __restrict__)? (\w+)")
_BLOCKS_PER_MULTIPROCESSOR = 1024

_compile_lock = threading.Lock()


@dataclass(frozen=True)
class KernelTemplate:
    """A ``__global__`` function template in a ``.cu`` file."""

    path: Path
    name: str

    def __call__(self, **arguments: np.dtype[Any] | str | int) -> Kernel:
        """Fill in the template's parameters, in the order that it declares them."""
        return Kernel(self, tuple((name, _spell(value)) for name, value in arguments.items()))


@dataclass(frozen=True)
class Kernel:
    """One instance of a template. It runs on the current GPU and stream."""

    template: KernelTemplate
    arguments: tuple[tuple[str, str], ...]

    @property
    def source(self) -> str:
        """The CUDA source, which needs no header."""
        return _PRELUDE + _read_with_includes(self.template.path)

    @property
    def expression(self) -> str:
        """The instance's name in C++."""
        return f"{self.template.name}<{', '.join(value for _, value in self.arguments)}>"

    def resident_blocks(self, threads: int) -> int:
        """Return how many blocks of this size the GPU runs at once."""
        import cupy

        per_multiprocessor = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            self._function().kernel.ptr, threads, 0
        )
        return int(per_multiprocessor) * _multiprocessors(cupy.cuda.runtime.getDevice())

    def launch(self, blocks: int, threads: int, /, **arguments: Any) -> None:
        """Launch the kernel. Its loops stride over the grid, so `blocks` is only a ceiling."""
        import cupy

        gpu = cupy.cuda.runtime.getDevice()
        parameters = _parameters(self)
        if arguments.keys() != parameters.keys():
            raise TypeError(f"{self.expression} takes {list(parameters)}, got {list(arguments)}.")
        values = tuple(
            parameter.check(arguments[name], gpu) for name, parameter in parameters.items()
        )
        blocks = min(blocks, _BLOCKS_PER_MULTIPROCESSOR * _multiprocessors(gpu))
        if blocks:
            self._function()((int(blocks),), (int(threads),), values)

    def _function(self) -> Any:
        import cupy

        with _compile_lock:
            return _compile(self, cupy.cuda.runtime.getDevice())


@dataclass(frozen=True)
class _Parameter:
    name: str
    c_type: str
    is_pointer: bool

    def check(self, value: Any, gpu: int) -> Any:
        dtype = _C_TYPES.get(self.c_type)
        if self.is_pointer:
            return np.uintp(0) if value is None else self._check_array(value, dtype, gpu)
        if dtype is not None:
            # Going through a Python number makes NumPy refuse an integer that does not fit.
            return dtype.type(value.item() if isinstance(value, np.generic) else value)
        if type(value).__name__ != self.c_type:
            raise TypeError(f"{self.name} must be a {self.c_type}, got {type(value).__name__}.")
        return value.as_struct()

    def _check_array(self, value: Any, dtype: np.dtype[Any] | None, gpu: int) -> Any:
        if device_of(value) != "cuda" or (value.size and value.data.device_id != gpu):
            raise TypeError(f"{self.name} must be a CuPy array on GPU {gpu}.")
        if dtype is None:
            return value
        if value.dtype != dtype:
            raise TypeError(f"{self.name} must be {dtype}, got {value.dtype}.")
        if not value.flags.c_contiguous:
            raise TypeError(f"{self.name} must be C-contiguous, got strides {value.strides}.")
        return value


def _spell(value: np.dtype[Any] | str | int) -> str:
    if isinstance(value, np.dtype):
        return _C_NAMES[value]
    return str(value).lower() if isinstance(value, bool) else str(value)


@functools.cache
def _read_with_includes(path: Path) -> str:
    # CuPy's disk cache is keyed on the source alone and would miss a change to a header.
    return re.sub(
        r'^#include "(.+)"$',
        lambda include: _read_with_includes(path.parent / include[1]),
        path.read_text(encoding="utf-8"),
        flags=re.MULTILINE,
    )


@functools.cache
def _parameters(kernel: Kernel) -> dict[str, _Parameter]:
    (declared,) = re.findall(
        rf"__global__[^{{]*?\b{kernel.template.name}\(([^)]*)\)",
        re.sub(r"//.*", "", kernel.source),
    )
    aliases = dict(kernel.arguments)
    return {
        name: _Parameter(name, aliases.get(c_type, c_type), bool(star))
        for c_type, star, name in _PARAMETER.findall(" ".join(declared.split()))
    }


@functools.cache
def _compile(kernel: Kernel, gpu: int) -> Any:
    import cupy

    with cupy.cuda.Device(gpu):
        module = cupy.RawModule(
            code=kernel.source, options=COMPILE_OPTIONS, name_expressions=[kernel.expression]
        )
        return module.get_function(kernel.expression)


@functools.cache
def _multiprocessors(gpu: int) -> int:
    import cupy

    return int(cupy.cuda.Device(gpu).attributes["MultiProcessorCount"])
