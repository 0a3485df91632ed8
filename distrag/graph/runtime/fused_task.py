"""What a worker runs: the fused steps of one task, within its limits and under its meters."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from distributed import Client, Worker
from distributed.metrics import context_meter

from distrag import _version
from distrag.arrays import Chunk
from distrag.device import (
    gpu_fault,
    memory_limits,
    metering,
    single_core,
    taking_turns_on_gpu,
    wait_for_kernels,
)
from distrag.graph.runtime import config, workers

_SECONDS_TO_SEND_A_WARNING = 0.5


class Slot(NamedTuple):
    """Stands for a task's input or for the result of an earlier step."""

    number: int


@dataclass(slots=True)
class FusedTask:
    """The steps of one task. It drops each intermediate result after its last use."""

    name: str
    steps: tuple[tuple[Any, ...], ...]
    """Each is a function and its arguments."""
    device: str | None
    """``distrag.device``; or None for its value when the job is submitted."""
    gpu: int | None
    """The GPU that the caller had chosen, which counts on Dask's threads alone."""
    version: str
    """The client's, since a worker may join after the client has looked at them all."""

    def __call__(self, *inputs: Any) -> Any:
        """Run the steps."""
        worker, device = workers.this_worker(), self.device or config.device()
        if self.version != _version.__version__:
            raise workers.mismatch("This worker", _version.__version__, self.version)
        try:
            with (
                config.task_device(device),
                contextlib.nullcontext() if worker else taking_turns_on_gpu(self.gpu),
                single_core(),
                memory_limits(workers.limits_of(worker) if worker else {}),
                metering(self.name, context_meter.meter),
            ):
                return self._run(inputs)
        except Exception as error:
            if device != "cpu" and (fault := gpu_fault()):
                _leave(worker, f"{fault}, in or before the task {self.name}")
                error.add_note("This process cannot use the GPU again. Start a new one.")
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        # The client pickles a job when it submits it, and its setting holds for the workers.
        return FusedTask, (
            self.name,
            self.steps,
            self.device or config.device(),
            None,
            self.version,
        )

    def _run(self, inputs: tuple[Any, ...]) -> Any:
        # Inputs take the slots -1, -2, ... and steps the slots 0, 1, ...
        slots = {~number: value for number, value in enumerate(inputs)}
        last_use = {
            argument.number: step
            for step, (_, *arguments) in enumerate(self.steps)
            for argument in arguments
            if isinstance(argument, Slot)
        }
        for step, (function, *arguments) in enumerate(self.steps):
            slots[step] = function(
                *(slots[a.number] if isinstance(a, Slot) else a for a in arguments)
            )
            for argument in arguments:
                if isinstance(argument, Slot) and last_use[argument.number] == step:
                    slots.pop(argument.number, None)
        if isinstance(result := slots[len(self.steps) - 1], Chunk):
            wait_for_kernels(result.values)  # so that a fault shows here, and not in a transfer
        return result


def _leave(worker: Worker | None, fault: str) -> None:
    """End a worker's process, so that its nanny starts another and Dask runs its tasks again."""
    if worker is None or (not worker.nanny and len(Client._instances)):
        return  # it is the user's own process
    message = f"distrag: the worker {worker.address} restarts after a CUDA fault: {fault}."
    logging.getLogger("distributed.worker").error(message)
    worker.log_event("warn", message)  # which clients show
    time.sleep(_SECONDS_TO_SEND_A_WARNING)
    os._exit(1)  # a graceful close would need the GPU
