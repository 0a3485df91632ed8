"""Find an array's device, copy arrays between devices, and tell what the machine's GPU can do.

CuPy is imported only once something asks for the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from distrag.device import staging
from distrag.device.phases import phase

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""

Device: TypeAlias = Literal["cpu", "cuda"]

_MIN_COMPUTE_CAPABILITY = (7, 5)
_HOST_WORKING_BYTES = 32 << 20
_WORKING_BYTES_PER_SMALL_ENTRY = 4096  # which makes 300,000 entries on an H100
_PAGE_BYTES = 4096
_DLPACK_CUDA = 2
_NO_CHANGE = contextlib.nullcontext()
_MIN_TIMED_BYTES = 1 << 20  # smaller copies are not worth reporting as a phase

_limits: ContextVar[Mapping[Device, int] | None] = ContextVar("limits", default=None)

before_gpu_use: ContextVar[Callable[[], None] | None] = ContextVar("before_gpu_use", default=None)
"""A hook that `resolve_device` calls before it answers "cuda". Tasks wait there for their turn."""


def device_of(array: object) -> Device:
    """Return ``"cuda"`` for a CuPy array and ``"cpu"`` for anything else."""
    # Another thread may be halfway through importing CuPy.
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", ())
    return "cuda" if isinstance(array, cupy_array) else "cpu"


def is_array(value: object) -> bool:
    """Tell whether `value` is a NumPy or a CuPy array."""
    return isinstance(value, np.ndarray) or device_of(value) == "cuda"


def namespace(array: object) -> Any:
    """Return the module, ``numpy`` or ``cupy``, whose functions take `array`."""
    cupy = sys.modules.get("cupy")
    return cupy if isinstance(array, getattr(cupy, "ndarray", ())) else np


def using_device_of(array: Array) -> contextlib.AbstractContextManager[object]:
    """Make the array's GPU the current one, so that new arrays and launches go to it."""
    xp = namespace(array)
    if xp is np or array.data.device_id == xp.cuda.runtime.getDevice():
        return _NO_CHANGE
    return xp.cuda.Device(array.data.device_id)  # type: ignore[no-any-return]


def on_stream(handle: int | None) -> contextlib.AbstractContextManager[object]:
    """Launch kernels on another library's stream of the current GPU. None changes nothing."""
    if handle is None:
        return _NO_CHANGE
    import cupy

    stream = types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    return cupy.cuda.Stream.from_external(stream)  # type: ignore[no-any-return]


def wait_for_kernels(array: Array) -> None:
    """Synchronize a CuPy array's stream, so that a later copy's time excludes the kernels'."""
    if device_of(array) == "cuda":
        with using_device_of(array):
            namespace(array).cuda.get_current_stream().synchronize()


def to_host(array: Array) -> NDArray[Any]:
    """Return `array` as a NumPy array, copying only from a GPU."""
    if device_of(array) == "cpu":
        return np.asarray(array)
    if array.nbytes < _MIN_TIMED_BYTES:
        return np.asarray(array.get())
    wait_for_kernels(array)
    return _download(array)


@phase("copy")
def _download(array: Array) -> NDArray[Any]:
    if not _is_worth_staging(array):
        return np.asarray(array.get())
    host = np.empty(array.shape, array.dtype)
    (source, rest), (target, target_rest) = _in_pages(array), _in_pages(host)
    staging.drain(source, lambda first, pages: np.copyto(target[first : first + len(pages)], pages))
    target_rest[:] = rest.get()
    return host


def to_device(array: Array, device: str) -> Array:
    """Return `array` on `device`, copying only if it is elsewhere."""
    if device in ("cuda", "auto") and device_of(array) == "cuda":
        return array
    if resolve_device(device) == "cpu":
        return to_host(array)
    if getattr(array, "nbytes", 0) < _MIN_TIMED_BYTES:
        return _upload(array)
    with phase("copy"):
        return _upload(array)


def _upload(array: Array) -> Array:
    import cupy

    if not _is_worth_staging(array):
        return cupy.asarray(array, order="C")
    there = cupy.empty(array.shape, array.dtype)
    (source, rest), (target, target_rest) = _in_pages(array), _in_pages(there)
    staging.fill(target, lambda first, pages: np.copyto(pages, source[first : first + len(pages)]))
    target_rest[:] = cupy.asarray(rest)
    return there


def from_dlpack(tensor: Any) -> Array:
    """Return a NumPy or a CuPy array that shares the memory of a DLPack tensor."""
    kind, number = tensor.__dlpack_device__()
    if kind != _DLPACK_CUDA:
        return np.from_dlpack(tensor)
    import cupy

    with cupy.cuda.Device(number):
        return cupy.from_dlpack(tensor)


def from_pointer(
    address: int, shape: tuple[int, ...], dtype: Any, gpu: int, owner: object
) -> Array:
    """Return a contiguous CuPy array over memory of `owner`, without DLPack's overhead."""
    import cupy

    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = cupy.cuda.UnownedMemory(address, size, owner, gpu)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def _is_worth_staging(array: Any) -> bool:
    """Tell whether to copy the array in pieces through pinned buffers, and not in one call."""
    is_large = is_array(array) and array.nbytes > 2 * staging.PIECE_BYTES
    return is_large and array.flags.c_contiguous and array.dtype.isnative


def _in_pages(array: Array) -> tuple[Array, Array]:
    """Return two views of an array's bytes: its whole pages as a matrix, and the remainder."""
    flat, end = array.reshape(-1).view(np.uint8), array.nbytes - array.nbytes % _PAGE_BYTES
    return flat[:end].reshape(-1, _PAGE_BYTES), flat[end:]


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], device: Device) -> Array:
    """Return an uninitialised array on `device`."""
    if device == "cpu":
        return np.empty(shape, dtype)
    import cupy

    return cupy.empty(shape, dtype)


@contextlib.contextmanager
def memory_limits(limits: Mapping[Device, int]) -> Iterator[None]:
    """Cap what `memory_bytes` reports in the block, at a Dask worker's limit for each device."""
    token = _limits.set(limits)
    try:
        yield
    finally:
        _limits.reset(token)


def memory_bytes(device: Device) -> int:
    """Return the size of the host's or the current GPU's memory, or this thread's lower limit."""
    if device == "cpu":
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        import cupy

        pool_limit = cupy.get_default_memory_pool().get_limit()
        size = pool_limit or gpu_memory(cupy.cuda.runtime.getDevice())
    return int(min(size, (_limits.get() or {}).get(device, size)))


def working_bytes(device: Device, cores: int = 1) -> int:
    """Return how many bytes one temporary array may take, on the CPU or on the current GPU.

    On the CPU, an array that several `cores` work on may be that much larger.
    """
    share = memory_bytes(device) // 64
    return min(share, cores * _HOST_WORKING_BYTES) if device == "cpu" else share


def is_small(entries: int, device: Device) -> bool:
    """Tell whether the host picks among so many entries sooner than `device` launches its kernels.

    It then also spares the first call their compilation.
    """
    return entries <= working_bytes(device) // _WORKING_BYTES_PER_SMALL_ENTRY


@functools.cache
def gpu_memory(gpu: int) -> int:
    """Return a GPU's size in bytes. Makes no CUDA context."""
    import cupy

    return int(cupy.cuda.runtime.getDeviceProperties(gpu)["totalGlobalMem"])


def resolve_device(device: str) -> Device:
    """Turn ``"auto"``, ``"cuda"`` or ``"cpu"`` into the device that this process will use.

    If no GPU can be used, ``"cuda"`` raises `RuntimeError`. ``"auto"`` then gives the CPU, with a
    warning if the machine does have a GPU.
    """
    if device not in ("auto", "cuda", "cpu"):
        raise ValueError(f"Expected the device 'auto', 'cuda' or 'cpu', got {device!r}.")
    if device == "cpu" or (device == "auto" and not _gpu_is_visible()):
        return "cpu"
    problem = gpu_problem()
    if problem is None:
        if prepare := before_gpu_use.get():
            prepare()
        return "cuda"
    if device == "cuda":
        raise RuntimeError(f"The device 'cuda' was asked for, but {problem}.")
    warnings.warn(
        f"This machine has a GPU, but {problem}. Running on the CPU; "
        "set distrag.device to 'cpu' to do so without this warning.",
        RuntimeWarning,
        stacklevel=1,  # one location, so that Python shows it once
    )
    return "cpu"


def _gpu_is_visible() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _has_gpu_driver()


@functools.cache
def _has_gpu_driver() -> bool:
    return Path("/dev/nvidiactl").exists() or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


@functools.cache
def gpu_problem() -> str | None:
    """Return why this process cannot use a GPU, or None if it can. Makes no CUDA context."""
    try:
        import cupy
    except ImportError as error:
        return f"CuPy does not import ({error}); install distrag's extra 'cuda12' or 'cuda13'"
    try:
        properties = cupy.cuda.runtime.getDeviceProperties(0)
        cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError) as error:
        return f"CUDA does not start ({error})"
    capability = properties["major"], properties["minor"]
    if capability < _MIN_COMPUTE_CAPABILITY:
        return "its compute capability is {}.{}, and distrag needs {}.{}".format(
            *capability, *_MIN_COMPUTE_CAPABILITY
        )
    return None


def gpu_fault() -> str | None:
    """Return the sticky error, such as an illegal address, that broke the CUDA context, or None."""
    if "cupy" not in sys.modules or gpu_problem():
        return None
    cuda = sys.modules["cupy"].cuda
    try:
        if cuda.driver.ctxGetCurrent():
            cuda.runtime.deviceSynchronize()
    except RuntimeError as error:
        return str(error)
    return None


def gpu_count() -> int:
    """Return how many GPUs this process may use. Makes no CUDA context."""
    import cupy

    return int(cupy.cuda.runtime.getDeviceCount())
