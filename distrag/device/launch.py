"""Compiling CUDA kernels on first use, and launching them with checked arguments.

CuPy passes whatever bytes it is given. The launcher therefore reads each kernel's parameter list
from its source, takes arguments by name, and holds them to the declared types.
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

_C_TYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype("bool"),
    "int": np.dtype("int32"),
    "int64": np.dtype("int64"),
    "float": np.dtype("float32"),
    "double": np.dtype("float64"),
}
_C_NAMES = {dtype: name for name, dtype in _C_TYPES.items()}
_PRELUDE = "using int64 = long long;\n"
_PARAMETER = re.compile(r"(?:const )?(\w+)(\*)?(?: __restrict__)? (\w+)")
_BLOCKS_PER_MULTIPROCESSOR = 32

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
    dtype: np.dtype[Any]
    is_pointer: bool

    def check(self, value: Any, gpu: int) -> Any:
        if not self.is_pointer:
            # Going through a Python number makes NumPy refuse an integer that does not fit.
            return self.dtype.type(value.item() if isinstance(value, np.generic) else value)
        if value is None:
            return np.uintp(0)
        if device_of(value) != "cuda" or (value.size and value.device.id != gpu):
            raise TypeError(f"{self.name} must be a CuPy array on GPU {gpu}.")
        if value.dtype != self.dtype:
            raise TypeError(f"{self.name} must be {self.dtype}, got {value.dtype}.")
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
        name: _Parameter(name, _C_TYPES[aliases.get(c_type, c_type)], bool(star))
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
