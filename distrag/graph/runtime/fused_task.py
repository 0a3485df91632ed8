"""The function that a worker runs for one task: several calls, fused into a list of steps."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from distributed import Client, Worker
from distributed.metrics import context_meter

from distrag import _version
from distrag.arrays import Chunk, Table, columns_of
from distrag.device import (
    gpu_fault,
    memory_limits,
    metering,
    single_core,
    taking_turns_on_gpu,
    wait_for_kernels,
)
from distrag.graph.runtime import config, workers
from distrag.graph.runtime.calls import Call, Entry, External, Key, inputs_first

_SECONDS_TO_SEND_A_WARNING = 0.5


class Slot(NamedTuple):
    """A reference: 0, 1, ... are the steps' results, and -1, -2, ... are the task's inputs."""

    number: int


Steps: TypeAlias = tuple[tuple[Any, ...], ...]
"""Each step is (function, *arguments). A `Slot` among the arguments is looked up."""

# Tasks share their slots, which leaves the garbage collector fewer objects to visit.
_slot = functools.lru_cache(Slot)


def steps_of(calls: Sequence[Call], *, is_template: bool = False) -> tuple[Steps, list[Any]]:
    """Return steps that run some calls in order, and the arguments that are their inputs.

    These are the calls and `External`s that are computed elsewhere, and in a template each `Entry`.
    """
    slots: dict[Key, Slot] = {}
    inputs, steps = list[Any](), list[tuple[Any, ...]]()

    def new_input(argument: Any) -> Slot:
        inputs.append(argument)
        return _slot(-len(inputs))

    for call in calls:
        step: list[Any] = [call.function]
        for argument in call.arguments:
            if type(argument) is Call or type(argument) is External:
                if argument.key not in slots:
                    slots[argument.key] = new_input(argument)
                step.append(slots[argument.key])
            elif type(argument) is Entry:
                step.append(new_input(argument) if is_template else argument.value())
            else:
                step.append(argument)
        slots[call.key] = _slot(len(steps))
        steps.append(tuple(step))
    return tuple(steps), inputs


def run_steps(steps: Steps, inputs: Sequence[Any]) -> Any:
    """Run steps in order, and free each intermediate result after its last use."""
    slots = {~number: value for number, value in enumerate(inputs)}
    last_use = {a.number: at for at, step in enumerate(steps) for a in step if type(a) is Slot}
    for at, (function, *arguments) in enumerate(steps):
        slots[at] = function(*[slots[a.number] if type(a) is Slot else a for a in arguments])
        for argument in arguments:
            if type(argument) is Slot and last_use[argument.number] == at:
                slots.pop(argument.number, None)
    return slots[len(steps) - 1]


def run_here(output: Call) -> Any:
    """Compute a call in this thread, without Dask."""
    return run_steps(*steps_of(inputs_first([output])))


@dataclass(slots=True)
class FusedTask:
    """Runs a task's steps, on the device and the version of distrag that the client meant."""

    name: str
    steps: Steps
    device: str | None
    """The value of ``distrag.device``, or None to read it when the job is submitted."""
    gpu: int | None
    """The GPU that the caller had selected. Only Dask's threads use it; a worker has its own."""
    version: str
    """The client's version of distrag. Each task checks it, since a worker may join at any time."""

    def __call__(self, *inputs: Any) -> Any:
        """Run the steps on one core, within the worker's memory limits, and meter their phases."""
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
                _restart(worker, f"{fault}, in or before the task {self.name}")
                error.add_note("This process cannot use the GPU again. Start a new one.")
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        # The client pickles a job when it submits it, and its setting holds for the workers.
        device = self.device or config.device()
        return FusedTask, (self.name, self.steps, device, None, self.version)

    def _run(self, inputs: tuple[Any, ...]) -> Any:
        if isinstance(result := run_steps(self.steps, inputs), Chunk | Table):
            for column in columns_of(result).values():
                wait_for_kernels(column.values)  # A fault must show here, not in a later transfer.
        return result


def _restart(worker: Worker | None, fault: str) -> None:
    """End a worker's process, so that its nanny starts another and Dask runs its tasks again."""
    if worker is None or (not worker.nanny and len(Client._instances)):
        return  # This is the user's own process.
    message = f"distrag: the worker {worker.address} restarts after a CUDA fault: {fault}."
    logging.getLogger("distributed.worker").error(message)
    worker.log_event("warn", message)  # Clients show it as a warning.
    time.sleep(_SECONDS_TO_SEND_A_WARNING)
    os._exit(1)  # A graceful close would need the GPU.
