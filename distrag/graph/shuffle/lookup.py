"""Look the keys of one collection up in another, with no process holding all keys of a large one.

`distrag.arrays.steps.lookup` explains directories. Here their rows are ids, as in ``gather.py``.
Each partition on the left looks its keys up in a directory that has all their matches:

- If the right side is small, that is its whole directory, which is sent to every task.
- If the left side is small, it is the part of the right side's directory that the left asks for.
- Otherwise both sides send their distinct keys to *buckets*, by a hash. Each bucket sends the
  entries that match back to the partitions that asked.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk
from distrag.arrays.core.attrs.keys import KeyProblems, KeyReport, as_type, common_type
from distrag.arrays.core.schema import named_dtype
from distrag.arrays.steps import lookup, unique
from distrag.arrays.steps.lookup import COUNT, ROW, keys_in
from distrag.device import Device, resolve_device
from distrag.graph.plans.base import Plan
from distrag.graph.plans.blockwise import on_device
from distrag.graph.plans.operands import only_attr
from distrag.graph.plans.selection import VALUES_ONLY, Selection
from distrag.graph.runtime import config, lowering
from distrag.graph.runtime.calls import Call, Fusion, identity, merge_tree
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange
from distrag.graph.shuffle.gather import ROW_BITS, splits_by_partition
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Depth

_ENTRY_BYTES = 48  # of a directory, with the longest key that is not text
# Every task goes through all of a directory that it is sent, so that must not dwarf its own keys.
_MAX_SENT_ROWS, _MAX_SENT_PARTITIONS = 1 << 16, 4


@dataclass(frozen=True)
class Keys:
    """A key for each row of a plan. Each of `calls` gives those of a partition, on the host."""

    plan: Plan
    calls: Sequence[Call]
    token: str
    text_bytes: float = 0

    @classmethod
    def of_attr(cls, plan: Plan, name: str, beside: Plan) -> Keys:
        """Return an attribute, in the type in which it is compared with that of another plan."""
        dtype = common_type(*(named_dtype(dict(p.schema.row_attrs)[name]) for p in (plan, beside)))
        selection = Selection(depth=Depth.ATTRS, row_attrs=(name,))
        calls = plan.each(f"keys-{dtype}", functools.partial(_attr_as, dtype), selection)
        return cls(plan, calls, token_of(plan.token, name, dtype), plan.text_bytes.get(name, 0))

    @classmethod
    def of_rows(cls, plan: Plan) -> Keys:
        """Return the digests of the rows. A job computes them once."""
        rows = (on_device(plan.call(index, VALUES_ONLY)) for index in range(plan.npartitions))
        calls = [call.then("digests", unique.digests, Fusion.UNLESS_SHARED) for call in rows]
        return cls(plan, calls, token_of(plan.token, "digests"))

    @property
    def nbytes(self) -> float:
        """An estimate of the size of their directory."""
        return float(self.plan.row_estimate.sum() * (_ENTRY_BYTES + self.text_bytes))

    @property
    def is_counted(self) -> bool:
        """Whether their number can be trusted not to be far above its estimate."""
        plan = self.plan
        is_small = plan.npartitions <= _MAX_SENT_PARTITIONS
        return plan.sizes.total_rows is not None or plan.has_reliable_sizes or is_small

    @property
    def fit_in_a_partition(self) -> bool:
        """Whether their directory is known to be no larger than a partition."""
        return self.is_counted and self.nbytes <= config.partition_bytes()

    def can_be_sent_to(self, other: Keys) -> bool:
        """Tell whether they are few enough for the task of each partition of `other`."""
        limit = max(_MAX_SENT_ROWS, _MAX_SENT_PARTITIONS * other.plan.row_estimate.mean())
        return self.fit_in_a_partition and self.plan.row_estimate.sum() <= limit

    def directories(self) -> list[Call]:
        """Return the call that gives each partition's directory."""
        return [
            Call(("directory", self.token, index), _directory, (keys, index))
            for index, keys in enumerate(self.calls)
        ]


def look_up(left: Keys, right: Keys) -> list[Call]:
    """Return, for each partition on the left, the call that gives what `lookup.look_up` does."""
    token = token_of(left.token, right.token)
    if right.can_be_sent_to(left):
        matches = [_merged(right.token, right.directories())] * len(left.calls)
    elif left.can_be_sent_to(right):
        wanted = _merged(left.token, left.directories())
        found = [
            Call(("asked", token, index), _asked_for, (directory, wanted))
            for index, directory in enumerate(right.directories())
        ]
        matches = [_merged(token, found)] * len(left.calls)
    else:
        matches = _through_buckets(left, right, token)
    return [
        Call(("look-up", token, index), _look_up, pair, Fusion.UNLESS_SHARED)
        for index, pair in enumerate(zip(matches, left.calls, strict=True))
    ]


def compare(left: Keys, right: Keys) -> KeyProblems:
    """Report now on the keys that only one side has, or that either side repeats."""
    token, count = token_of(left.token, right.token), _bucket_count(left, right)
    sides = [_to_buckets(keys, count) for keys in (left, right)]
    reports = [
        Call(("compare", token, index), _compare, tuple(side.received(index) for side in sides))
        for index in range(count)
    ]
    root = merge_tree([call.as_task() for call in reports], ("merge", token), KeyProblems.merge)
    return lowering.run([root], action="join")[0]  # type: ignore[no-any-return]


def _merged(token: str, directories: list[Call]) -> Call:
    tasks = [call.as_task() for call in directories] if len(directories) > 1 else directories
    root = merge_tree(tasks, ("merge", f"{token}-directories"), _merge)
    return root.then("whole", identity, Fusion.BARRIER)


def _bucket_count(*sides: Keys) -> int:
    count = math.ceil(sum(keys.nbytes for keys in sides) / config.partition_bytes())
    if all(keys.plan.sizes.total_rows is not None for keys in sides):
        rows = max(int(keys.plan.row_estimate.sum()) for keys in sides)
        return max(min(count, rows), 1)
    return max(keys.plan.npartitions for keys in sides)  # a partition's keys are sure to fit


def _to_buckets(keys: Keys, count: int) -> Exchange:
    token = token_of(keys.token, count)
    sources = [
        Call(("buckets", token, index), _by_bucket, (directory, count))
        for index, directory in enumerate(keys.directories())
    ]
    return Exchange("keys", token, sources, is_small=keys.fit_in_a_partition)


def _through_buckets(left: Keys, right: Keys, token: str) -> list[Call]:
    count, askers = _bucket_count(left, right), len(left.calls)
    offers = _to_buckets(right, count)
    questions = offers if left.token == right.token else _to_buckets(left, count)
    sources = [
        Call(("answer", token, at), _answer, (offers.received(at), questions.received(at), askers))
        for at in range(count)
    ]
    answers = Exchange("answers", token, sources, is_small=left.fit_in_a_partition)
    return [answers.received(index) for index in range(askers)]


def _device() -> Device:
    return resolve_device(config.device())


def _attr_as(dtype: np.dtype[Any], chunk: Chunk) -> NDArray[Any]:
    return as_type(only_attr(chunk), dtype)


def _directory(keys: NDArray[Any], index: int) -> Chunk:
    return lookup.directory(keys, index << ROW_BITS, _device())


def _merge(*directories: Chunk) -> Chunk:
    return lookup.merged(directories, _device())


def _look_up(directory: Chunk, keys: NDArray[Any]) -> NDArray[np.int64]:
    return lookup.look_up(directory, keys, _device())


def _asked_for(directory: Chunk, wanted: Chunk) -> Chunk:
    return directory._take_rows(np.flatnonzero(_look_up(wanted, keys_in(directory))[:, COUNT]))


def _by_bucket(directory: Chunk, count: int) -> list[Pieces]:
    buckets = lookup.buckets_of(keys_in(directory), count)
    # NumPy sorts small integers in linear time.
    order = np.argsort(buckets.astype(np.min_scalar_type(count)), kind="stable")
    splits = lengths_to_splits(np.bincount(buckets, minlength=count))
    return [Pieces(directory._take_rows(order), splits)]


def _answer(offers: Chunk, questions: Chunk, askers: int) -> list[Pieces]:
    """Return the entry for each question that has one. A question's row tells who asked it."""
    found = _look_up(_merge(offers), keys_in(questions))
    kept = np.flatnonzero(found[:, COUNT])
    splits = splits_by_partition(questions.values[kept, ROW], askers)
    return [Pieces(questions._like(found)._take_rows(kept), splits)]


def _compare(*sides: Chunk) -> KeyProblems:
    # Two copies of a key are enough to show that it is repeated.
    keys = (keys_in(side).repeat(side.values[:, COUNT].clip(max=2)) for side in sides)
    return KeyReport._of(*keys)._problems
