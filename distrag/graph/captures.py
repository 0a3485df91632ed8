"""Noticing when a variable that a user's function reads has changed before the function runs.

Python looks up a closure's variables, globals and attributes when a function runs, and a lazy job
runs it long after the call that planned it. So the functions in
``[x.map_partitions(lambda p: p * g) for g in (1, 2)]`` would both use 2. Copying those variables
would double a model's memory and cut the function off from its caches, so they are only watched.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import inspect
import random
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from distrag.graph.fingerprints import describe, is_users_code, names_in, unwrapped

_SMALL_BYTES = 1 << 12
_MISSING = object()
# The program may draw from these too, and the function does not depend on how often it has.
_RANDOM = np.random.Generator, np.random.RandomState, random.Random

_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
_lock = threading.RLock()


class _Variable(NamedTuple):
    """A closure's cell, a global or an attribute."""

    owner: Any
    name: str
    read: Callable[[], Any]

    @property
    def key(self) -> tuple[int, str]:
        return id(self.owner), self.name

    def state(self) -> bytes | None:
        """Describe the value. One whose own variables are watched is known by its identity."""
        value = self.read()
        if _has_variables(value) or isinstance(value, _RANDOM):
            return str(id(value)).encode()
        return describe(value, sample_arrays=True)


class Watch:
    """The variables that a function reads, as they are now. Those that it changes are let be."""

    def __init__(self, function: object, name: str) -> None:
        self.name = name
        variables = _variables_of(function)
        self._values = [variable.read() for variable in variables]  # so that no id is used again
        self._states = {variable.key: (variable, variable.state()) for variable in variables}
        self._own_keys: set[tuple[int, str]] = set()
        self._runs = 0
        self._change_at_submission: str | None = None
        with _lock:
            _watches.add(self)

    def require_unchanged(self) -> None:
        """Refuse to run a function whose variables have been changed."""
        if changed := self._first_change():
            raise RuntimeError(
                f"{self.name} reads {changed!r}, which has changed since the collection was made, "
                "as the variable of a loop does. Bind its value, by passing it to map_partitions "
                "as an argument or with functools.partial; or make the collection again."
            )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Stop watching what the function changes in the block, such as a cache or a counter."""
        try:
            yield
        finally:
            self._forget_changes()

    def _forget_changes(self) -> None:
        with _lock:
            self._runs += 1
            for key, (variable, state) in self._states.items():
                # Large values are looked at after the trial on the client and the first partition.
                is_due = self._runs <= 2 or len(state or b"") < _SMALL_BYTES
                if is_due and variable.state() != state:
                    self._own_keys.add(key)
            for watch in _watches if self._own_keys else ():  # other functions may share them
                for key in self._own_keys:
                    watch._states.pop(key, None)

    def __getstate__(self) -> dict[str, Any]:
        # A job is pickled when it is submitted to a cluster. The workers get the verdict alone.
        verdict = {"_change_at_submission": self._first_change(), "name": self.name}
        return {**verdict, "_states": {}, "_own_keys": set(), "_runs": 0}

    def _first_change(self) -> str | None:
        with _lock:
            changed = (own.name for own, state in self._states.values() if own.state() != state)
            return next(changed, self._change_at_submission)


def _variables_of(function: Any) -> list[_Variable]:
    """Find the variables that a function can reach.

    An attribute counts if any of the user's code that is reached mentions its name. More names can
    lead to more code, so the search is repeated until it finds no new name.
    """
    names = {"__call__", "__getitem__", "forward"}
    while True:
        count, found, seen, pending = len(names), list[_Variable](), set[int](), [function]
        while pending:
            if id(value := unwrapped(pending.pop())) in seen or not _has_variables(value):
                continue
            seen.add(id(value))
            if isinstance(value, FunctionType) and is_users_code(value):
                names.update(names_in(value.__code__)[1])
            for variable in _variables_in(value, names):
                found.append(variable)
                pending.append(variable.read())
        if len(names) == count:
            return found


def _has_variables(value: Any) -> bool:
    if isinstance(value, type | ModuleType):
        return is_users_code(value)
    wrappers = FunctionType, MethodType, functools.partial, property, staticmethod, classmethod
    if isinstance(unwrapped(value), (*wrappers, SimpleNamespace, argparse.Namespace)):
        return True
    is_container = isinstance(value, dict | list | tuple | set | np.ndarray)
    return is_users_code(type(value)) and hasattr(value, "__dict__") and not is_container


def _variables_in(value: Any, names: set[str]) -> Iterator[_Variable]:
    """Yield the variables that a function or an object has itself."""
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield _Variable(cell, name, functools.partial(_cell_contents, cell))
        if is_users_code(value):
            known = value.__globals__
            for name in filter(known.__contains__, names_in(value.__code__)[0]):
                yield _Variable(known, name, functools.partial(known.get, name, _MISSING))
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
    else:
        for name in sorted(names):
            read = functools.partial(inspect.getattr_static, value, name, _MISSING)
            if read() is not _MISSING:
                yield _Variable(value, name, read)


def _bound(role: str, values: list[Any]) -> Iterator[_Variable]:
    """Yield values that cannot be replaced, but that can be changed in place."""
    for value in values:
        name = f"{role} of type {type(value).__name__}"
        yield _Variable(value, name, functools.partial(_itself, value))


def _itself(value: Any) -> Any:
    return value


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return _MISSING
