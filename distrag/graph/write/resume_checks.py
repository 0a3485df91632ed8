"""Check that a plan still computes the rows that an earlier attempt at the same write stored.

A resumed write finds earlier attempts by a hash of its plan, which fully describes distrag's own
steps. But a user's function may read any file or module, and a Dask input is known only by its key.
So for each of those in the plan, one stored partition is computed again and compared.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, LossyCodec, assemble_table, join_rows
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan, on_host
from distrag.graph.plans.blockwise import on_device
from distrag.graph.plans.encode import codes_selection
from distrag.graph.plans.read_store import stored_plan
from distrag.graph.plans.table import columns_by_name
from distrag.graph.runtime import calls, lowering
from distrag.graph.runtime.calls import Call, External, Fusion
from distrag.graph.udf.determinism import trial_run
from distrag.graph.write.duplicate_guard import NAME_IT, are_close
from distrag.store import Codec, ConflictError, Folder, Manifest, Part
from distrag.store.codecs import Codecs
from distrag.store.manifest import APPEND, REPLACE, Header
from distrag.store.partition import read_decoded
from distrag.store.versions import read_header

# How much a half-precision model's results may differ between GPUs, relative to the largest value.
_HALF_PRECISION_DRIFT = 0.02


def same_parts(
    plan: Plan, codecs: Codecs, folder: Folder, parts: Mapping[int, Part | None]
) -> bool:
    """Return whether a plan computes the parts of an unfinished write. None is an empty part."""
    # Prefer partitions that have rows, since they tell more.
    for index in _sample(plan, sorted(parts, key=lambda index: (parts[index] is None, index))):
        made, part = _recompute(plan, index, codecs), parts[index]
        is_same = (
            are_close(made, read_decoded(folder, part, plan.schema)) if part else len(made) == 0
        )
        if not is_same:
            return False
    return True


def same_version(plan: Plan, codecs: Codecs, folder: Folder, version: int, store: Manifest) -> bool:
    """Return whether a plan computes the rows that were published as `version`.

    `store` is that version's manifest or, if it has expired, the latest. Raises `ConflictError` for
    an append whose rows differ only slightly, or differ on every run, as they may not be new rows.
    """
    if next(_sample(plan, range(plan.npartitions)), None) is None:
        return True
    later = (read_header(folder, number) for number in range(version + 1, store.version + 1))
    if any(header.mode == REPLACE for header in later):
        return True  # its rows are gone, and `resuming.published_version` has warned of that
    stored, header = stored_plan(folder, store), read_header(folder, version)
    cuts = _divisions_in_store(plan, header, stored, store.version)
    empty_last = np.argsort(np.diff(cuts) == 0, kind="stable").tolist()
    for index in _sample(plan, empty_last):
        made, rows = _recompute(plan, index, codecs), slice(*cuts[index : index + 2])
        old = join_rows(lowering.run(repartition.slice_rows(stored, rows).each("host", on_host)))
        if are_close(made, old):
            continue
        if header.mode == APPEND and (
            are_close(made, old, within=_HALF_PRECISION_DRIFT)
            or not are_close(made, _recompute(plan, index, codecs))
        ):
            raise ConflictError(
                f"Version {version} of {folder} was appended by this same program, whose results "
                "differ from run to run, so distrag cannot tell whether these rows are new. "
                f"Nothing was written. To append once, {NAME_IT}."
            )
        return False
    return True


def _sample(plan: Plan, indices: Iterable[int]) -> Iterator[int]:
    """Yield each partition that uses a `Fusion.ONCE` call or Dask input that no earlier one did."""
    tried: set[object] = set()
    for index in indices:
        sources: set[object] = set()
        for call in calls.inputs_first([plan.call(index)]):
            is_external = any(isinstance(argument, External) for argument in call.arguments)
            if call.fusion is Fusion.ONCE or is_external:
                sources.add(call.key[:2])
        if not sources <= tried:
            tried |= sources
            yield index


def _divisions_in_store(
    plan: Plan, header: Header, stored: Plan, version: int
) -> NDArray[np.int64]:
    """Return the boundaries of the plan's partitions, as row numbers in the store."""
    first = header.appended[0] if header.mode == APPEND and header.appended else 0
    cuts = stored.divisions[stored.divisions >= first]
    # The store's boundaries are the plan's, unless it left out empty partitions or was compacted.
    if version == header.version and len(cuts) == plan.npartitions + 1:
        return cuts
    return first + plan.resolved.divisions


def _recompute(plan: Plan, index: int, codecs: Codecs) -> Any:
    """Compute a partition as it would be read back: on the host, and after any lossy codecs."""
    columns = columns_by_name(plan)
    outputs = [_as_read_back(column, index, codecs.get(name)) for name, column in columns.items()]
    with trial_run(plan.provenance.functions):
        chunks = lowering.run([call.then("host", on_host) for call in outputs], action="to_zarr")
    if not plan.schema.fields:
        return chunks[0]
    return assemble_table(chunks[0].row_attrs, dict(zip(columns, chunks, strict=True)))


def _as_read_back(plan: Plan, index: int, codec: Codec) -> Call:
    if not isinstance(codec, LossyCodec):
        return plan.call(index)
    if selection := codes_selection(plan, codec):
        codes = plan.call(index, selection)
    else:
        codes = on_device(plan.call(index)).then(
            f"encode-{codec}", functools.partial(_encoded, codec)
        )
    return codes.then(
        "decode", functools.partial(codec._decode, frame_shape=plan.schema.dense_shape)
    )


def _encoded(codec: LossyCodec, chunk: Chunk) -> Chunk:
    return codec._encode_checked(chunk)[0]
