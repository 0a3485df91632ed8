"""Compile CUDA kernels on first use, and launch them with checked arguments.

CuPy passes a kernel whatever bytes it is given. `Kernel.launch` therefore reads the parameter list
from the kernel's source, takes arguments by name, and checks them against the declared types. A
``void*`` takes any array, and any pointer takes None. A struct takes an object whose class has the
struct's name and an ``as_struct`` method.
"""

from __future__ import annotations

import functools
import re
import struct
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device.slow_compile import compiling

# Automatic fused multiply-add is off, so that every instance of a template rounds alike.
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
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_BLOCKS_PER_MULTIPROCESSOR = 1024
_NULL = np.uintp(0)

_compile_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class KernelTemplate:
    """A ``__global__`` function template in a ``.cu`` file."""

    path: Path
    name: str
    shared_bytes: int = 0
    """The dynamic shared memory of a block."""
    for_hopper: bool = False
    """Whether it needs instructions that only Hopper has; see `runs_hopper_kernels`."""

    @functools.cache  # noqa: B019, since templates live as long as their modules
    def __call__(self, **arguments: np.dtype[Any] | str | int) -> Kernel:
        """Return an instance. Give the template's parameters in the order of their declaration."""
        return Kernel(self, {name: _spell(value) for name, value in arguments.items()})


@dataclass(frozen=True, eq=False)
class Kernel:
    """One instance of a template. It runs on the current GPU and stream."""

    template: KernelTemplate
    arguments: Mapping[str, str]

    @property
    def source(self) -> str:
        """The CUDA source, with its includes expanded."""
        return _PRELUDE + _read_with_includes(self.template.path)

    @property
    def expression(self) -> str:
        """The instance's name in C++."""
        return f"{self.template.name}<{', '.join(self.arguments.values())}>"

    def resident_blocks(self, threads: int) -> int:
        """Return how many blocks of this size the GPU runs at once."""
        import cupy

        gpu = cupy.cuda.runtime.getDevice()
        per_multiprocessor = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            _compile(self, gpu).kernel.ptr, threads, self.template.shared_bytes
        )
        return int(per_multiprocessor) * _multiprocessors(gpu)

    def launch(self, blocks: int, threads: int, /, **arguments: Any) -> None:
        """Launch at most `blocks` blocks of `threads` threads.

        Kernels use grid-stride loops, so fewer blocks do the same work. Raise `TypeError` if the
        arguments do not match the kernel's parameters in name, type, layout or device.
        """
        import cupy

        gpu, checks = cupy.cuda.runtime.getDevice(), _parameter_checks(self)
        if arguments.keys() != checks.keys():
            raise TypeError(f"{self.expression} takes {list(checks)}, got {list(arguments)}.")
        values = tuple([check(arguments[name], gpu) for name, check in checks.items()])
        if blocks := min(blocks, _BLOCKS_PER_MULTIPROCESSOR * _multiprocessors(gpu)):
            shared = self.template.shared_bytes
            _compile(self, gpu)((int(blocks),), (int(threads),), values, shared_mem=shared)


def as_struct(*fields: Any) -> NDArray[Any]:
    """Return the bytes of a C++ struct, from its fields in order, which each take eight.

    An array gives a pointer, which is null if it is empty. An int gives int64, and a float double.
    """
    values = [
        field if isinstance(field, int | float) else field.data.ptr if field.size else 0
        for field in fields
    ]
    packed = struct.pack("".join("d" if isinstance(v, float) else "q" for v in values), *values)
    return np.frombuffer(packed, (np.void, len(packed)))


def multiprocessors() -> int:
    """Return the number of streaming multiprocessors of the current GPU."""
    import cupy

    return _multiprocessors(cupy.cuda.runtime.getDevice())


def runs_hopper_kernels() -> bool:
    """Tell whether the current GPU is an H100 or its kin, and NVRTC can be told to compile for it.

    CuPy names the architecture too. Before version 12.9, NVRTC refuses a second name.
    """
    import cupy

    cuda = cupy.cuda
    return bool(cuda.Device().compute_capability == "90" and cuda.nvrtc.getVersion() >= (12, 9))


def _check_for(name: str, c_type: str, is_pointer: bool) -> Callable[[Any, int], Any]:
    """Return a function of a value and a GPU that checks and converts one kernel argument."""
    import cupy

    dtype = _C_TYPES.get(c_type)
    scalar: Any = getattr(dtype, "type", None)

    def pointer(value: Any, gpu: int) -> Any:
        if value is None:
            return _NULL
        if not isinstance(value, cupy.ndarray) or (value.data.device_id != gpu and value.size):
            raise TypeError(f"{name} must be a CuPy array on GPU {gpu}.")
        if dtype is not None and value.dtype != dtype:
            raise TypeError(f"{name} must be {dtype}, got {value.dtype}.")
        if dtype is not None and not value._c_contiguous:  # `flags` takes 7 times as long
            raise TypeError(f"{name} must be C-contiguous, got strides {value.strides}.")
        return value

    def number(value: Any, gpu: int) -> Any:
        # Going through a Python number makes NumPy refuse an integer that does not fit.
        return scalar(value.item() if isinstance(value, np.generic) else value)

    def record(value: Any, gpu: int) -> Any:
        if type(value).__name__ != c_type:
            raise TypeError(f"{name} must be a {c_type}, got {type(value).__name__}.")
        return value.as_struct()

    return pointer if is_pointer else record if dtype is None else number


def _spell(value: np.dtype[Any] | str | int) -> str:
    """Return a template argument as C++ source."""
    if isinstance(value, np.dtype):
        return _C_NAMES[value]
    return str(value).lower() if isinstance(value, bool) else str(value)


@functools.cache
def _read_with_includes(path: Path) -> str:
    # CuPy's disk cache is keyed on the source alone and would miss a change to a header.
    seen: set[Path] = set()

    def read_once(path: Path) -> str:
        if path.resolve() in seen:
            return ""
        seen.add(path.resolve())
        text = path.read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda include: read_once(path.parent / include[1]), text)

    return read_once(path)


@functools.cache
def _parameter_checks(kernel: Kernel) -> dict[str, Callable[[Any, int], Any]]:
    """Parse the kernel's declaration, and return a check for each parameter, in order."""
    (declared,) = re.findall(
        rf"__global__[^{{]*?\b{kernel.template.name}\(([^)]*)\)",
        re.sub(r"//.*", "", kernel.source),
    )
    return {
        name: _check_for(name, kernel.arguments.get(c_type, c_type), bool(star))
        for c_type, star, name in _PARAMETER.findall(" ".join(declared.split()))
    }


@functools.cache
def _compile(kernel: Kernel, gpu: int) -> Any:
    import cupy

    options = COMPILE_OPTIONS + (("-arch=sm_90a",) if kernel.template.for_hopper else ())
    with _compile_lock, compiling(), cupy.cuda.Device(gpu):
        module = cupy.RawModule(
            code=kernel.source, options=options, name_expressions=[kernel.expression]
        )
        function = module.get_function(kernel.expression)
        if kernel.template.shared_bytes:
            function.max_dynamic_shared_size_bytes = kernel.template.shared_bytes
        return function


@functools.cache
def _multiprocessors(gpu: int) -> int:
    import cupy

    return int(cupy.cuda.Device(gpu).attributes["MultiProcessorCount"])
