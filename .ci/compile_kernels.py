"""Compile every kernel family with NVRTC for old, common and new GPUs. This needs no GPU."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.bindings import nvrtc

import distrag.kernels
from distrag.device import Kernel
from distrag.device.launch import COMPILE_OPTIONS


def compiler_output(kernel: Kernel, architecture: int | str) -> str:
    """Compile to machine code, and return the warnings and errors."""
    name = kernel.template.path.name.encode()
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), name, 0, [], [])
    nvrtc.nvrtcAddNameExpression(program, kernel.expression.encode())
    options = [option.encode() for option in (*COMPILE_OPTIONS, f"-arch=sm_{architecture}")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    output = log.decode().strip("\0 \n")
    return output if status == nvrtc.nvrtcResult.NVRTC_SUCCESS else f"{status.name}\n{output}"


def main() -> int:
    """Compile everything, and return the number of compiles with something to say."""
    architectures = [75, 80, 90, max(nvrtc.nvrtcGetSupportedArchs()[1])]
    families = {source.parent.name for source in Path(distrag.kernels.__path__[0]).glob("*/*.cu")}
    failures = 0
    for family in sorted(families):
        kernels = set(importlib.import_module(f"distrag.kernels.{family}.cuda").instances())
        jobs = [
            (kernel, architecture)
            for kernel in kernels
            for architecture in (["90a"] if kernel.template.for_hopper else architectures)
        ]
        with ThreadPoolExecutor() as pool:
            outputs = list(pool.map(lambda job: compiler_output(*job), jobs))
        for (kernel, architecture), output in zip(jobs, outputs, strict=True):
            if output:
                failures += 1
                print(f"{kernel.expression} for sm_{architecture}:\n{output}")
        print(f"{family}: {len(kernels)} kernels for sm_{', sm_'.join(map(str, architectures))}")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main()))
