"""How the CUDA kernel's two sides are laid out, worked out on the host from the lengths alone.

Each side becomes a *tape* of parallel *tracks*. Rows are sorted by length and dealt across the
tracks; the rows that lie side by side are a *rank*, as long as the longest of them. Whole ranks are
grouped into *runs* of about equal length, and one work item is a held run against a streamed run::

               run 0                         run 1
               rank 0           rank 1       rank 2    rank 3
    track 0    aaaaaaaaaaaaaaaa cccccccccccc eeeeeeeee ggggggg
    track 1    bbbbbbbbbbbbbbb. ddddddddddd. ffffffff. hhhhhh.

The *held* tape is measured in *slots* of K frames, one to a lane. A warp takes one *strip* of it at
a time: 32 slots, across all tracks. The *streamed* tape is measured in *steps* of R frames and has
one track for each warp of a block.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# More tracks share more loads, until ranks of unlike rows cost this much in padding.
_MOST_PADDING = 1.1


@dataclass(frozen=True)
class Ranks:
    """Rows dealt across tracks."""

    rows: NDArray[np.int32]
    """(ranks, tracks); -1 fills up the last rank."""
    sizes: NDArray[np.int64]

    @classmethod
    def longest_first(cls, sizes: NDArray[np.int64], most_tracks: int) -> Ranks:
        """Deal rows across as many tracks as wastes little; `most_tracks` is a power of two."""
        # NumPy sorts 16-bit keys by radix, several times faster.
        keys = sizes.max() - sizes
        order = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")
        falling, tracks = sizes[order], most_tracks
        while tracks * falling[::tracks].sum() > _MOST_PADDING * falling.sum():
            tracks //= 2
        rows = np.full(-(-len(sizes) // tracks) * tracks, -1, np.int32)
        rows[: len(sizes)] = order
        return cls(rows.reshape(-1, tracks), falling[::tracks])

    @classmethod
    def in_order(cls, sizes: NDArray[np.int64]) -> Ranks:
        """Put rows on one track, so that rank i is row i."""
        return cls(np.arange(len(sizes), dtype=np.int32)[:, None], sizes)

    @property
    def tracks(self) -> int:
        """The number of rows in a rank."""
        return int(self.rows.shape[1])

    @property
    def length(self) -> int:
        """The total size of one track."""
        return int(self.sizes.sum())

    def cut(self, run_length: int, *, alignment: int = 1, margin: int = 0) -> Tape:
        """Group ranks into runs that start at multiples of `alignment`, from `margin` on."""
        starts = np.cumsum(self.sizes) - self.sizes
        first_ranks = np.flatnonzero(np.diff(starts // max(run_length, 1), prepend=-1))
        run_ranks = np.append(first_ranks, len(self.sizes))
        padded = self.sizes.copy()
        padded[run_ranks[1:] - 1] += -np.add.reduceat(self.sizes, first_ranks) % alignment
        rank_splits = np.cumsum(np.append(margin, padded))
        return Tape(self.rows, rank_splits.astype(np.int32), run_ranks)


@dataclass(frozen=True)
class Tape:
    """Ranks at their positions, grouped into runs."""

    rows: NDArray[np.int32]
    rank_splits: NDArray[np.int32]
    """Where each rank starts, and where the last one ends."""
    run_ranks: NDArray[np.int64]
    """The first rank of each run, and the number of ranks."""

    @property
    def tracks(self) -> int:
        """The number of rows in a rank."""
        return int(self.rows.shape[1])

    @property
    def runs(self) -> int:
        """The number of runs."""
        return len(self.run_ranks) - 1

    @property
    def run_splits(self) -> NDArray[np.int32]:
        """Where each run starts, and where the last one ends."""
        return self.rank_splits[self.run_ranks]


def slots_for(lengths: NDArray[np.int64], frames_per_slot: int) -> NDArray[np.int64]:
    """Return the size of each row on the held tape."""
    return np.maximum(-(-lengths // frames_per_slot), 1)


def steps_for(lengths: NDArray[np.int64], frames_per_step: int) -> NDArray[np.int64]:
    """Return the size of each row on the streamed tape, with at least one frame of gap."""
    return lengths // frames_per_step + 1
