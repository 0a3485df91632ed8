"""The plan of a collection whose rows are *clips*: spans of one channel of an audio file."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Schema, assemble, attrs_only
from distrag.arrays.core.attrs.metadata import Metadata
from distrag.arrays.core.attrs.timing import RATE
from distrag.device import phase
from distrag.formats.audio import decoding
from distrag.formats.audio.decoding import Header
from distrag.graph import RaggedCollection
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.in_memory import in_memory
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.plans.selection import Selection, numbers_of
from distrag.graph.plans.table import Column
from distrag.graph.runtime import loading
from distrag.graph.runtime.calls import Call, Fusion
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Depth

# Files up to this size are decoded in runs. One whose sound looks like a frame's header is then
# decoded again, which befalls one in eight at this size.
_MAX_SHORT_FLAC_BYTES = 1 << 20

CLIP = np.dtype(
    [
        ("path", object),
        *((name, np.int64) for name in ("channel", "start", "length", *Header._fields)),
    ]
)
"""`start` and `length` count samples at the collection's rate. The file's header follows them."""


def collection_of_clips(
    clips: NDArray[Any], rate: int, attrs: Mapping[str, NDArray[Any]], **cutting: Any
) -> RaggedCollection:
    """Return a row for each clip, with attributes. `cutting` is for `choose_divisions`."""
    plan = Clips(clips, rate, **cutting)
    labels = in_memory(attrs_only(attrs, len(clips)), copy=False, divisions=plan.divisions)
    return RaggedCollection(Column(plan, labels))


class Clips(Plan):
    """A task decodes only the selected clips. Their lengths need no read at all."""

    def __init__(self, clips: NDArray[Any], rate: int, **cutting: Any) -> None:
        self.clips, self.rate = clips, rate
        schema = Schema(np.dtype(np.float32), 1, (), metadata=Metadata.of({RATE: rate}))
        rows, splits = np.arange(len(clips) + 1), lengths_to_splits(clips["length"])
        cuts = choose_divisions(rows, schema.nbytes(rows, splits), **cutting)
        sizes = Sizes.exactly(np.stack([np.diff(cuts), np.diff(splits[cuts])], axis=1))
        fields = [np.ascontiguousarray(clips[name]) for name in CLIP.names or ()]
        super().__init__("read-audio", (fields, rate, cuts), schema, sizes)

    def _of_partition(self, index: int) -> NDArray[Any]:
        return self.clips[self.divisions[index] : self.divisions[index + 1]]

    def _row_items(self, index: int) -> Call:
        return self._row_items_call(index, np.asarray, self._of_partition(index)["length"])

    def _widen(self, selection: Selection) -> Selection:
        return selection.unshared

    def _make_call(self, index: int, selection: Selection) -> Call:
        clips = self._of_partition(index)
        clips = clips if selection.rows is None else clips[numbers_of(selection.rows)]
        if selection.depth is Depth.VALUES:
            call = self._new_call(index, selection, _decoded, clips, self.rate)
            return replace(call, fusion=Fusion.UNLESS_SHARED)
        splits = lengths_to_splits(clips["length"])
        shape = assemble(np.empty((splits[-1], 0), bool), [splits], {})
        return self._new_call(index, selection, selection._replace(rows=None).of, shape)


@phase("read")
def _decoded(clips: NDArray[Any], rate: int) -> Chunk:
    """Decode clips into their places in one array. Clips of one file share its opening."""
    splits = lengths_to_splits(clips["length"])
    values, is_short = np.empty(splits[-1], np.float32), _is_short_flac(clips, rate)
    spans = np.stack([clips["size"], splits[:-1], clips["length"]], axis=1)
    is_done, paths, rows = np.zeros(len(clips), bool), clips["path"], clips.tolist()

    def decode(run: Sequence[int]) -> None:
        # Short files take one call, since each of soundfile's would idle the thread for the GIL.
        if short := [at for at in run if is_short[at]]:
            from distrag.formats.audio import flac  # It imports Numba, which is slow.

            is_done[short] = flac.decode_each(paths[short].tolist(), spans[short], values)
        rest = (at for at in run if not is_done[at])
        for (path, *header), group in itertools.groupby(rest, lambda at: _file_of(rows[at])):
            with decoding.opened(path, Header(*header)) as recording:
                for at in group:
                    _, channel, start, *_ = rows[at]
                    recording.read(start, channel, rate, values[splits[at] : splits[at + 1]])

    loading.in_runs(decode, sorted(range(len(clips)), key=rows.__getitem__))
    for file in clips[is_done][["path", "size", "modified_ns"]].tolist():
        decoding.require_unchanged(*file)
    return assemble(values, [splits], {})


def _is_short_flac(clips: NDArray[Any], rate: int) -> NDArray[np.bool_]:
    """Tell which clips are all of a small FLAC file, with nothing to convert."""
    is_small = (clips["flac_at"] == 0) & (clips["size"] <= _MAX_SHORT_FLAC_BYTES)
    is_plain = (clips["channels"] == 1) & (clips["rate"] == rate)
    return np.asarray(is_small & is_plain & (clips["length"] == clips["frames"]))


def _file_of(clip: tuple[Any, ...]) -> tuple[Any, ...]:
    path, _, _, _, *header = clip
    return path, *header
