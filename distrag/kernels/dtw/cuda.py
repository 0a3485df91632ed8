"""DTW on the GPU: choosing a layout, packing the tapes and launching the sweep."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distrag.device import Array, Kernel, KernelTemplate, namespace, working_bytes
from distrag.kernels.dtw.sequences import METRICS, Sequences
from distrag.kernels.dtw.tapes import Ranks, Tape, slots_for, steps_for
from distrag.kernels.spans import WARP

_HERE = Path(__file__).parent
_SWEEP = KernelTemplate(_HERE / "sweep.cu", "sweep")
_PACK_HELD = KernelTemplate(_HERE / "pack.cu", "pack_held")
_PACK_STREAM = KernelTemplate(_HERE / "pack.cu", "pack_stream")
_UNIT_FRAMES = KernelTemplate(_HERE / "pack.cu", "unit_frames")

_COSTS = {
    "sqeuclidean": "SqEuclidean",
    "euclidean": "Euclidean",
    "cityblock": "Cityblock",
    "cosine": "Cosine",
}

# (K, R): the frames in a slot and in a step, by item size and by whether there is one channel.
_TILES = {
    (4, True): [(32, 4), (16, 4), (8, 4)],
    (8, True): [(16, 2)],
    (4, False): [(8, 4)],
    (8, False): [(4, 4)],
}
_STEP_OVERHEAD_CELLS = 5  # a step's shuffles and loads, in the time of one-channel cells
_ITEMS_PER_BLOCK = 16  # enough for the last items to leave few multiprocessors idle
_LONGEST_RUN_STEPS = 4096  # keeps the columns between strips within reach of the L2 cache
_PACK_THREADS = 128


def all_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Fill `out[i, j]` for every row i of `x` and j of `y`."""
    # Every cost is symmetric, so either side may be the held one.
    layout, strides = min(
        (_Layout.for_all_pairs(x, y), (len(y), 1)),
        (_Layout.for_all_pairs(y, x), (1, len(y))),
        key=lambda choice: choice[0].work,
    )
    _sweep(layout, *layout.cut_into_items(), out, strides, paired=False)


def row_pairs(x: Sequences, y: Sequences, out: Array) -> None:
    """Fill `out[i]` for row i of `x` and of `y`."""
    layout = _Layout.for_row_pairs(x, y)
    held = layout.held_ranks.cut(1, alignment=layout.width)
    streamed = layout.streamed_ranks.cut(layout.streamed_ranks.length, margin=WARP)
    _sweep(layout, held, streamed, out, (1, 0), paired=True)


def unit_frames(frames: Array, zero_mark: float) -> Array:
    """Scale frames to length 1, and add a channel that is `zero_mark` for zero frames, else 0."""
    count, channels = frames.shape
    out = namespace(frames).empty((count, channels + 1), frames.dtype)
    _UNIT_FRAMES(T=frames.dtype).launch(
        -(-count // _PACK_THREADS),
        _PACK_THREADS,
        frames=frames,
        count=count,
        channels=channels,
        zero_mark=zero_mark,
        out=out,
    )
    return out


def instances() -> Iterator[Kernel]:
    """Yield kernels that between them take every branch of the source."""
    for (itemsize, one_channel), tiles in _TILES.items():
        dtype = np.dtype(f"f{itemsize}")
        yield _UNIT_FRAMES(T=dtype)
        for (k, r), metric, windowed in zip(
            itertools.cycle(tiles), METRICS, itertools.cycle((False, True))
        ):
            yield _PACK_HELD(T=dtype, K=k)
            yield _PACK_STREAM(T=dtype, R=r)
            yield _sweep_kernel(dtype, metric, k, r, one_channel, windowed)


def _sweep_kernel(
    dtype: np.dtype[Any], metric: str, k: int, r: int, one_channel: bool, windowed: bool
) -> Kernel:
    return _SWEEP(
        T=dtype, Cost=_COSTS[metric], K=k, R=r, ONE_CHANNEL=one_channel, WINDOWED=windowed
    )


@dataclass(frozen=True)
class _Layout:
    """Which side is held, the tile of one step, and both sides dealt across tracks."""

    held: Sequences
    streamed: Sequences
    frames_per_slot: int
    frames_per_step: int
    held_ranks: Ranks
    streamed_ranks: Ranks

    @classmethod
    def for_all_pairs(cls, held: Sequences, streamed: Sequences) -> _Layout:
        k, r = _best_tile(held)
        # The lanes of a track each read another step of the stream. With many channels that
        # overflows L1, so tracks get narrower.
        tracks = _power_of_two_up_to(min(held.channels, WARP))
        warps = 4 if held.channels == 1 else 8
        return cls(
            held,
            streamed,
            k,
            r,
            Ranks.longest_first(slots_for(held.lengths, k), tracks),
            Ranks.longest_first(steps_for(streamed.lengths, r), warps),
        )

    @classmethod
    def for_row_pairs(cls, held: Sequences, streamed: Sequences) -> _Layout:
        k, r = _best_tile(held)
        # Narrow tracks idle fewer lanes, given enough pairs to fill the GPU with them.
        warps = _kernel_for(held, k, r).resident_blocks(WARP)
        tracks = _power_of_two_up_to(min(len(held) // warps, WARP // 2))
        return cls(
            held,
            streamed,
            k,
            r,
            Ranks.longest_first(slots_for(held.lengths, k), tracks),
            Ranks.in_order(steps_for(streamed.lengths, r)),
        )

    @property
    def kernel(self) -> Kernel:
        return _kernel_for(self.held, self.frames_per_slot, self.frames_per_step)

    @property
    def width(self) -> int:
        """The lanes of one held track."""
        return WARP // self.held_ranks.tracks

    @property
    def strips(self) -> int:
        return -(-self.held_ranks.length // self.width)

    @property
    def work(self) -> int:
        """The time of the sweep, in proportion."""
        steps = (self.streamed_ranks.length + self.width - 1) * self.streamed_ranks.tracks
        return self.strips * steps * _step_time(self.frames_per_slot, self.frames_per_step)

    def cut_into_items(self) -> tuple[Tape, Tape]:
        blocks = self.kernel.resident_blocks(WARP * self.streamed_ranks.tracks)
        item = self.strips * self.streamed_ranks.length / (_ITEMS_PER_BLOCK * blocks)
        # A held run loses half a strip at its end, and a streamed run `width` steps in each strip.
        # This shape of an item makes the two losses equal, and so their sum least.
        steps = min(math.sqrt(2 * item * self.width), self.streamed_ranks.length)
        steps = min(max(steps, item / self.strips), _LONGEST_RUN_STEPS)
        held = self.held_ranks.cut(round(item / steps * self.width), alignment=self.width)
        steps = min(item * held.runs / self.strips, _LONGEST_RUN_STEPS)
        return held, self.streamed_ranks.cut(math.ceil(steps), margin=WARP)


def _kernel_for(side: Sequences, k: int, r: int) -> Kernel:
    windowed = side.radii is not None
    return _sweep_kernel(side.frames.dtype, side.metric, k, r, side.channels == 1, windowed)


def _best_tile(held: Sequences) -> tuple[int, int]:
    return min(
        _TILES[held.frames.itemsize, held.channels == 1],
        key=lambda tile: slots_for(held.lengths, tile[0]).sum() * _step_time(*tile) / tile[1],
    )


def _step_time(k: int, r: int) -> int:
    return k * r + _STEP_OVERHEAD_CELLS


def _power_of_two_up_to(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _sweep(
    layout: _Layout,
    held: Tape,
    streamed: Tape,
    out: Array,
    strides: tuple[int, int],
    *,
    paired: bool,
) -> None:
    xp = namespace(out)
    longest_run = int(np.diff(streamed.rank_splits if paired else streamed.run_splits).max())
    # Lanes run on past their own rows: by their lag, or until the warp's longest pair is done.
    overrun = WARP + (longest_run if paired else 0)
    column_steps = longest_run + 2 * layout.width
    column_size = streamed.tracks * column_steps * held.tracks * layout.frames_per_step
    threads = WARP * streamed.tracks
    blocks = min(
        held.runs * streamed.runs,
        layout.kernel.resident_blocks(threads),
        max(working_bytes("cuda") // (column_size * out.itemsize), 1),
    )
    layout.kernel.launch(
        blocks,
        threads,
        **_pack_held(layout, held),
        **_pack_stream(layout, streamed, overrun),
        channels=layout.held.channels,
        paired=paired,
        columns=xp.zeros(blocks * column_size, out.dtype),
        column_steps=column_steps,
        next_item=xp.zeros(1, np.int32),
        out=out,
        held_stride=strides[0],
        stream_stride=strides[1],
    )


def _pack_held(layout: _Layout, tape: Tape) -> dict[str, Any]:
    side, xp = layout.held, namespace(layout.held.frames)
    run_strips = tape.run_splits // layout.width
    strips = int(run_strips[-1])
    held = xp.empty((strips, side.channels, layout.frames_per_slot * WARP), side.frames.dtype)
    slots = xp.empty((strips, WARP, 4), np.int32)
    _PACK_HELD(T=held.dtype, K=layout.frames_per_slot).launch(
        -(-strips * WARP // _PACK_THREADS),
        _PACK_THREADS,
        **_rows_on_tape(side, tape),
        radii=None if side.radii is None else xp.asarray(side.radii),
        strips=strips,
        held=held,
        slots=slots,
    )
    return {
        "held": held,
        "slots": slots,
        "run_strips": xp.asarray(run_strips),
        "held_runs": tape.runs,
        "held_tracks": tape.tracks,
    }


def _pack_stream(layout: _Layout, tape: Tape, overrun: int) -> dict[str, Any]:
    side, xp = layout.streamed, namespace(layout.streamed.frames)
    steps = int(tape.rank_splits[-1]) + overrun
    stream = xp.empty(
        (tape.tracks, steps, side.channels, layout.frames_per_step), side.frames.dtype
    )
    border = xp.empty((tape.tracks, steps, layout.frames_per_step), side.frames.dtype)
    rows = _rows_on_tape(side, tape)
    _PACK_STREAM(T=stream.dtype, R=layout.frames_per_step).launch(
        -(-tape.tracks * steps // _PACK_THREADS),
        _PACK_THREADS,
        **rows,
        steps=steps,
        stream=stream,
        border=border,
    )
    return {
        "stream": stream,
        "border": border,
        "steps": steps,
        "rank_splits": rows["rank_splits"],
        "run_ranks": xp.asarray(tape.run_ranks, np.int32),
        "stream_runs": tape.runs,
        "stream_rows": rows["rows"],
        "stream_splits": rows["row_splits"],
        "stream_radii": None if side.radii is None else xp.asarray(side.radii),
    }


def _rows_on_tape(side: Sequences, tape: Tape) -> dict[str, Any]:
    xp = namespace(side.frames)
    return {
        "frames": side.frames,
        "row_splits": xp.asarray(side.row_splits),
        "channels": side.channels,
        "rows": xp.asarray(tape.rows),
        "rank_splits": xp.asarray(tape.rank_splits),
        "ranks": len(tape.rows),
        "tracks": tape.tracks,
    }
