"""Detect that a variable which a user's function reads has changed before the function runs.

Python looks up a closure's variables, globals and attributes when a function runs, and a lazy job
runs it long after the call that planned it. So the functions in
``[x.map_partitions(lambda p: p * g) for g in (1, 2)]`` would both use 2. Copying those variables
would double a model's memory and cut the function off from its caches, so they are only watched.
"""

from __future__ import annotations

import argparse
import contextlib
import dis
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from distrag.device import is_array
from distrag.graph.runtime.calls import identity
from distrag.graph.udf import random_streams
from distrag.graph.udf.function_tokens import (
    Description,
    describe,
    is_users_code,
    names_in,
    unwrapped,
)

_SMALL_BYTES = 1 << 12
_MAX_KEYS_WATCHED_APART = 64
_MISSING = object()
# Python and torch.nn.Module use these attributes of an object without the user's code naming them.
_IMPLIED_NAMES = "__call__", "__getitem__", "forward", "_modules", "_parameters", "_buffers"
_READING_ALL_ATTRIBUTES = frozenset({"vars", "getattr", "__dict__", "asdict", "astuple"})

_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
_numbers = itertools.count()
_lock = threading.RLock()


class _Variable(NamedTuple):
    """A closure's cell, a global, an attribute, or an entry of a small dict."""

    owner: Any
    name: str
    read: Callable[[], Any]
    is_name: bool = False
    """Whether it is a cell or a global, to which only code that names it can assign."""


class _Snapshot:
    """A variable, and what it held when the collection was made."""

    def __init__(self, variable: _Variable) -> None:
        self.variable, self._value = variable, variable.read()
        self._length = _length_of(self._value)
        # A value that has variables of its own is watched through those, and is not hashed.
        self._is_whole = not _has_variables(self._value)
        self.description = _described(self._value) if self._is_whole else None

    def has_changed(self) -> bool:
        value = self.variable.read()
        if self._is_whole:
            return _digest(_described(value)) != _digest(self.description)
        # A notebook's cell that is run again makes a new, equal function.
        return value is not self._value and (
            _digest(_described(value)) != _digest(_described(self._value))
        )

    def was_assigned(self) -> bool:
        """Tell whether the program has given the name another value."""
        return self.variable.is_name and self.variable.read() is not self._value

    def was_changed_by_a_run(self, *, thoroughly: bool) -> bool:
        """Tell whether the run that has just ended changed the value, as it might fill a cache.

        Without `thoroughly`, a large value is compared by its length alone.
        """
        value = self.variable.read()
        if value is not self._value:
            return not self.variable.is_name and self.has_changed()
        is_small = self.description is None or self.description.size < _SMALL_BYTES
        return self.has_changed() if thoroughly or is_small else _length_of(value) != self._length


class Watch:
    """Snapshots of the variables that a function reads, except those that it changes itself."""

    def __init__(self, function: object, name: str) -> None:
        self.name, self._number = name, next(_numbers)
        self._snapshots = {(id(v.owner), v.name): _Snapshot(v) for v in _reachable(function)}
        self._runs = 0
        self._change_at_submission: str | None = None
        self._copied_generators: list[random_streams.Generator] = []
        described = [s.description for s in self._snapshots.values() if s.description]
        self.is_random = any(description.generators for description in described)
        """Whether the function holds a random generator, whose draws depend on their order."""
        self.has_scratch = any(description.has_open_file for description in described)
        """Whether calls would disturb each other, through an open file or an array they fill."""
        with _lock:
            _watches.add(self)

    def require_unchanged(self) -> None:
        """Raise if a variable has changed since its snapshot."""
        if changed := self._first_change():
            raise RuntimeError(
                f"{self.name} reads {changed!r}, which has changed since the collection was made, "
                "as the variable of a loop does. Pass the value to map_partitions as an argument, "
                "and pass a copy of an object that will change; or make the collection again."
            )

    @contextlib.contextmanager
    def running(self, partition: int = 0) -> Iterator[None]:
        """Surround a run of the function on one partition.

        Variables that change during the run, such as a cache or a counter, are no longer watched.
        """
        with _lock:
            for generator in self._copied_generators:
                random_streams.branch(generator, self._number, partition)
        try:
            yield
        finally:
            self._forget_changes()
        # The program may have assigned to a variable while the job was running.
        if any(snapshot.was_assigned() for snapshot in list(self._snapshots.values())):
            self.require_unchanged()

    def _forget_changes(self) -> None:
        with _lock:
            self._runs += 1
            is_early = self._runs <= 2  # These are the trial on the client and the first partition.
            for key, snapshot in list(self._snapshots.items()):
                if snapshot.was_changed_by_a_run(thoroughly=is_early):
                    self.has_scratch |= _is_buffer(snapshot.variable.read())
                    for watch in _watches:  # Other functions may share the variable.
                        watch._snapshots.pop(key, None)

    def __getstate__(self) -> dict[str, Any]:
        # A job is pickled when it is submitted to a cluster, so the check is made now, and workers
        # get only its result. They also get the random generators. Those travel in one pickle with
        # the function, so they arrive as the very objects that it uses.
        with _lock:
            found = (s.description for s in self._snapshots.values() if s.description)
            held = {id(rng): rng for description in found for rng in description.generators}
        return vars(self) | {
            "_snapshots": {},
            "_change_at_submission": self._first_change(),
            "_copied_generators": self._copied_generators or list(held.values()),
        }

    def _first_change(self) -> str | None:
        with _lock:
            changed = (s.variable.name for s in self._snapshots.values() if s.has_changed())
            return next(changed, self._change_at_submission)


def buffer_digests(function: object) -> list[bytes | None]:
    """Hash each array that a function holds, to tell later whether it has filled one."""
    held = (variable.read() for variable in _reachable(function))
    return [_digest(_described(value)) for value in held if _is_buffer(value)]


def _is_buffer(value: Any) -> bool:
    return isinstance(value, bytearray) or (is_array(value) and not isinstance(value, np.memmap))


def _described(value: Any) -> Description | None:
    return describe(value, to_watch=True)


def _digest(description: Description | None) -> bytes | None:
    return description and description.digest


def _length_of(value: Any) -> int | None:
    return len(value) if isinstance(value, dict | list | set) else None


def _reachable(function: Any) -> list[_Variable]:
    """Find the variables that a function can reach, except those to which its code assigns.

    An attribute counts if any of the user's code that is reached mentions its name. More names can
    lead to more code, so the search is repeated until it finds no new name.
    """
    names, assigned = set(_IMPLIED_NAMES), set[str]()
    while True:
        count, found, seen, pending = len(names), list[_Variable](), set[int](), [function]
        while pending:
            if id(value := unwrapped(pending.pop())) in seen or not _has_variables(value):
                continue
            seen.add(id(value))
            if isinstance(value, FunctionType) and is_users_code(value):
                names.update(names_in(value.__code__)[1])
                assigned.update(_assigned_by(value.__code__, value.__code__.co_freevars))
            for variable in _variables_in(value, names):
                found.append(variable)
                pending.append(variable.read())
        if len(names) == count:
            return [v for v in found if not (v.is_name and v.name in assigned)]


def _assigned_by(code: CodeType, cells: tuple[str, ...]) -> Iterator[str]:
    """Yield the globals, and those of `cells`, to which code or a function inside it assigns."""
    for step in dis.get_instructions(code):
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in cells):
            yield step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _assigned_by(constant, cells)


def _has_variables(value: Any) -> bool:
    """Tell whether a value is watched member by member, rather than hashed as a whole."""
    if isinstance(value, type | ModuleType):
        return is_users_code(value)
    if type(value) is dict:  # It may hold settings beside a counter that the function updates.
        return len(value) <= _MAX_KEYS_WATCHED_APART and all(type(key) is str for key in value)
    wrappers = FunctionType, MethodType, functools.partial, property, staticmethod, classmethod
    if isinstance(unwrapped(value), (*wrappers, SimpleNamespace, argparse.Namespace)):
        return True
    is_container = isinstance(value, dict | list | tuple | set | np.ndarray)
    return is_users_code(type(value)) and hasattr(value, "__dict__") and not is_container


def _variables_in(value: Any, names: set[str]) -> Iterator[_Variable]:
    """Yield the variables of a function or an object, without following them any further."""
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield _Variable(cell, name, functools.partial(_cell_contents, cell), is_name=True)
        if is_users_code(value):
            known = value.__globals__
            for name in filter(known.__contains__, names_in(value.__code__)[0]):
                read = functools.partial(known.get, name, _MISSING)
                yield _Variable(known, name, read, is_name=True)
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            yield from _bound("a default argument", defaults)
    elif isinstance(value, functools.partial):
        yield from _bound("an argument", [value.func, *value.args, *value.keywords.values()])
    elif isinstance(value, MethodType):
        yield from _bound("self", [value.__func__, value.__self__])
    elif isinstance(value, property):
        yield from _bound("a property", [value.fget])
    elif isinstance(value, staticmethod | classmethod):
        yield from _bound("a method", [value.__func__])
    elif type(value) is dict:
        yield _Variable(value, "the keys of a dict", functools.partial(tuple, value))
        for key in value:
            yield _Variable(value, key, functools.partial(value.get, key, _MISSING))
    else:
        reads_all = names & _READING_ALL_ATTRIBUTES and not isinstance(value, type | ModuleType)
        for name in sorted({*names, *vars(value)} if reads_all else names):
            read = functools.partial(inspect.getattr_static, value, name, _MISSING)
            if read() is not _MISSING:
                yield _Variable(value, name, read)


def _bound(role: str, values: list[Any]) -> Iterator[_Variable]:
    """Yield values that cannot be replaced, but that can be changed in place."""
    for value in values:
        name = f"{role} of type {type(value).__name__}"
        yield _Variable(value, name, functools.partial(identity, value))


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _MISSING
