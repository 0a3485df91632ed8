"""Checking that a plan still gives what an earlier write with its signature stored.

A signature covers distrag's own steps exactly. But a user's function may read any file or module,
so where a plan has one, a finished partition is made again and compared with the stored one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, LossyCodec, join
from distrag.graph.plans import repartition
from distrag.graph.plans.base import Plan, on_host
from distrag.graph.plans.blockwise import on_device
from distrag.graph.plans.encode import keeps_codes
from distrag.graph.plans.read_store import Stored
from distrag.graph.plans.selection import AS_CODES
from distrag.graph.runtime import calls, lowering
from distrag.graph.runtime.calls import External, Fusion
from distrag.graph.udf.determinism import trial_run
from distrag.graph.write.duplicate_guard import NAME_IT, are_alike
from distrag.store import Codec, ConflictError, Depth, Folder, Manifest, Part, read_partition
from distrag.store.manifest import Header
from distrag.store.versions import read_header
from distrag.store.write_records import APPEND, REPLACE

# How far a model's results may move on another GPU, as a share of the largest.
_HALF_PRECISION_DRIFT = 0.02


def gives_parts(plan: Plan, codec: Codec, folder: Folder, parts: Mapping[int, Part | None]) -> bool:
    """Tell whether a plan gives the partitions that an unfinished write has left."""
    for index in _to_try(plan, sorted(parts, key=lambda index: (parts[index] is None, index))):
        made, part = _made_again(plan, index, codec), parts[index]
        if not (are_alike(made, _read(folder, part, plan)) if part else not len(made)):
            return False
    return True


def gives_version(plan: Plan, codec: Codec, folder: Folder, version: int, store: Manifest) -> bool:
    """Tell whether a plan gives the rows that were written as `version`.

    `store` is that version's manifest or, if a vacuum has removed it, the latest.
    """
    if not any(True for _ in _to_try(plan, range(plan.npartitions))):
        return True
    later = (read_header(folder, number) for number in range(version + 1, store.version + 1))
    if any(header.mode == REPLACE for header in later):
        return True  # its rows are gone, and `published_as` has warned of that
    stored, header = Stored(folder, store), read_header(folder, version)
    cuts = _cuts_in_store(plan, header, stored)
    for index in _to_try(plan, np.argsort(np.diff(cuts) == 0, kind="stable").tolist()):
        made, rows = _made_again(plan, index, codec), slice(*cuts[index : index + 2])
        old = join(lowering.run(repartition.slice_rows(stored, rows).each("host", on_host)))
        if are_alike(made, old):
            continue
        if header.mode == APPEND and (
            are_alike(made, old, within=_HALF_PRECISION_DRIFT)
            or not are_alike(made, _made_again(plan, index, codec))
        ):
            raise ConflictError(
                f"Version {version} of {folder} was appended by this same program, whose results "
                "differ from run to run, so there is no telling whether these rows are new. "
                f"Nothing was written. To append once, {NAME_IT}."
            )
        return False
    return True


def _to_try(plan: Plan, indices: Iterable[int]) -> Iterator[int]:
    """Yield the first of some partitions for each user's function and each input held by Dask."""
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


def _cuts_in_store(plan: Plan, header: Header, stored: Stored) -> NDArray[np.int64]:
    """Return the row of the store at which each of the plan's partitions starts, and the end."""
    first = header.appended[0] if header.mode == APPEND and header.appended else 0
    cuts = stored.divisions[stored.divisions >= first]
    # A store leaves out empty partitions, and a compaction joins them.
    if stored.version == header.version and len(cuts) == plan.npartitions + 1:
        return cuts
    return first + plan.resolved.divisions


def _made_again(plan: Plan, index: int, codec: Codec) -> Chunk:
    """Compute a partition as it would come back from the store."""
    call = plan.call(index)
    if isinstance(codec, LossyCodec):
        if keeps_codes(plan, codec):
            call = plan.call(index, AS_CODES)
        else:
            call = on_device(call).then(f"encode-{codec}", functools.partial(_encoded, codec))
        decode = functools.partial(codec._decode, frame_shape=plan.schema.dense_shape)
        call = call.then("decode", decode)
    with trial_run(plan.provenance.functions):
        (chunk,) = lowering.run([call.then("host", on_host)], action="to_zarr")
    return chunk  # type: ignore[no-any-return]


def _encoded(codec: LossyCodec, chunk: Chunk) -> Chunk:
    return codec._encode_checked(chunk)[0]


def _read(folder: Folder, part: Part, plan: Plan) -> Chunk:
    chunk = read_partition(folder, part, range(part.sizes[0]), Depth.VALUES, part.row_attrs)
    if isinstance(part.codec, LossyCodec):
        return part.codec._decode(chunk, plan.schema.dense_shape)
    return chunk
