"""Integers that a training process shares with the workers of its DataLoader."""

from __future__ import annotations

import abc
import os
import weakref
from typing import Any

from distrag.torch.exchange import torch

_alive: weakref.WeakSet[SharedWithWorkers] = weakref.WeakSet()


class SharedWithWorkers(abc.ABC):
    """Holds a tensor in shared memory, and brings it up to date before each fork or pickle."""

    def __init__(self, size: int) -> None:
        self._shared = torch.zeros(size, dtype=torch.int64, device="cpu")
        self._process = os.getpid()
        _alive.add(self)

    def __getstate__(self) -> dict[str, Any]:
        self.refresh()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _alive.add(self)

    def refresh(self) -> None:
        """Record what only the training process can know. In a loader's worker, do nothing."""
        if torch.utils.data.get_worker_info():
            return
        is_new_process = self._process != os.getpid()
        if is_new_process:  # a rank from mp.spawn must not share the tensor with its siblings
            self._shared, self._process = self._shared.clone(), os.getpid()
        self._shared.share_memory_()
        self._record(is_new_process)

    @abc.abstractmethod
    def _record(self, is_new_process: bool) -> None: ...


def _refresh_all() -> None:
    for shared in list(_alive):
        shared.refresh()


os.register_at_fork(before=_refresh_all)
