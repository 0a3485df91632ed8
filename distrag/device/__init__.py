"""Which device an array is on, moving it, and running code there."""

from distrag.device.cores import core_count, on_all_cores, single_core
from distrag.device.launch import Kernel, KernelTemplate, multiprocessors
from distrag.device.placement import (
    Array,
    Device,
    device_of,
    empty,
    from_dlpack,
    gpu_count,
    gpu_memory,
    gpu_problem,
    is_array,
    memory_bytes,
    namespace,
    resolve_device,
    to_device,
    to_host,
    using_device_of,
    working_bytes,
)

__all__ = [
    "Array",
    "Device",
    "Kernel",
    "KernelTemplate",
    "core_count",
    "device_of",
    "empty",
    "from_dlpack",
    "gpu_count",
    "gpu_memory",
    "gpu_problem",
    "is_array",
    "memory_bytes",
    "multiprocessors",
    "namespace",
    "on_all_cores",
    "resolve_device",
    "single_core",
    "to_device",
    "to_host",
    "using_device_of",
    "working_bytes",
]
