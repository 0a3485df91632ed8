"""The exchange, by which every operation here moves rows between partitions.

1. A task for each *source* orders its rows by destination, and writes them to one scratch file.
2. A barrier collects the small handles to those files.
3. The task for each *destination* reads its piece of every file.

So each row is read once, written once and read again, however many partitions there are, and no
worker holds more than a partition. If a worker dies, Dask runs only its tasks again. Rows that are
known to fit in one partition stay in memory, and need no scratch folder.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distrag.arrays import join_rows
from distrag.device import resolve_device
from distrag.graph.runtime import config, task_annotations
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.scratch import Scratch, Spilled
from distrag.graph.runtime.tokens import token_of


class Exchange:
    """Moves rows from sources to numbered destinations.

    Each of `sources` gives an iterable of `Pieces`. They must have one schema, and there must be at
    least one in all. `is_small` keeps them in memory. `name` and `token` go into the tasks' keys.

    Where a job may need few of many sources, `sources` can be a function that makes one from its
    number. Each destination must then name its `senders`.
    """

    def __init__(
        self,
        name: str,
        token: str,
        sources: Sequence[Call] | Callable[[int], Call],
        *,
        is_small: bool,
    ) -> None:
        self._name, self._token, self._sources = name, token, sources
        self._scratch = None if is_small else Scratch.lasting()
        self._annotations = task_annotations.current()
        self._sent: dict[int, Call] = {}
        self._barriers: dict[tuple[int, ...] | None, Call] = {}

    def received(
        self, destination: int, *, on_device: bool = False, senders: tuple[int, ...] | None = None
    ) -> Call:
        """Return the call that gives a destination's rows, in the order of the sources.

        They are on the host, unless `on_device` asks for the worker's device. If only some
        sources can have rows for it, `senders` lists them, and the others need not run.
        """
        if senders not in self._barriers:
            sent = tuple(map(self._sender, self._every_source() if senders is None else senders))
            name = f"{self._name}-sent", self._token, token_of(senders)
            self._barriers[senders] = Call(name, _collect, sent, Fusion.BARRIER)
        key = f"{self._name}-receive", self._token, destination, on_device
        return Call(key, _receive, (self._barriers[senders], destination, on_device))

    def _every_source(self) -> range:
        assert not callable(self._sources)
        return range(len(self._sources))

    def _sender(self, index: int) -> Call:
        if index not in self._sent:
            scratch, sources = self._scratch, self._sources
            unique = (self._token, scratch.name) if scratch else (self._token,)
            arguments = scratch, index, sources(index) if callable(sources) else sources[index]
            key = f"{self._name}-send", *unique, index
            self._sent[index] = Call(key, _send, arguments, Fusion.NEVER, self._annotations)
        return self._sent[index]


def _send(scratch: Scratch | None, index: int, every: Iterable[Pieces]) -> Spilled | list[Pieces]:
    if scratch:
        return scratch.keep(str(index), every)
    return [pieces._replace(rows=pieces.rows.to("cpu")) for pieces in every]


def _collect(*sent: Any) -> Spilled | list[Pieces]:
    return Spilled.merge(sent) if isinstance(sent[0], Spilled) else list(itertools.chain(*sent))


def _receive(sent: Spilled | list[Pieces], destination: int, on_device: bool) -> Any:
    device = resolve_device(config.device()) if on_device else "cpu"
    if isinstance(sent, Spilled):
        return sent.read(destination, device)
    pieces = [
        rows._rows(range(*splits[destination - first : destination - first + 2].tolist()))
        for rows, splits, first in sent
        if 0 <= destination - first < len(splits) - 1
    ]
    return join_rows(pieces or [sent[0].rows._rows(range(0))]).to(device)
