"""The CPU and the GPU: where an array lives, copies between them, and launching kernels."""

from distrag.device.concurrency import current_gpu, taking_turns_on_gpu
from distrag.device.cores import core_count, on_all_cores, single_core
from distrag.device.launch import Kernel, KernelTemplate, multiprocessors
from distrag.device.phases import metering, phase
from distrag.device.placement import (
    Array,
    Device,
    device_of,
    empty,
    from_dlpack,
    gpu_count,
    gpu_fault,
    gpu_memory,
    gpu_problem,
    is_array,
    memory_bytes,
    memory_limits,
    namespace,
    resolve_device,
    to_device,
    to_host,
    using_device_of,
    wait_for_kernels,
    working_bytes,
)

__all__ = [
    "Array",
    "Device",
    "Kernel",
    "KernelTemplate",
    "core_count",
    "current_gpu",
    "device_of",
    "empty",
    "from_dlpack",
    "gpu_count",
    "gpu_fault",
    "gpu_memory",
    "gpu_problem",
    "is_array",
    "memory_bytes",
    "memory_limits",
    "metering",
    "multiprocessors",
    "namespace",
    "on_all_cores",
    "phase",
    "resolve_device",
    "single_core",
    "taking_turns_on_gpu",
    "to_device",
    "to_host",
    "using_device_of",
    "wait_for_kernels",
    "working_bytes",
]
