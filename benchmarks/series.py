"""Series from a long table, beside pandas."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import distrag as dr
from benchmarks.measure import Row, timed
from benchmarks.measures import per_second

SERIES, LENGTH = 100_000, 100


def by_hand(frame: Any) -> tuple[np.ndarray, ...]:
    """Return the ids, lengths, times and values, as a user of pandas would find them."""
    ordered = frame.sort_values(["id", "time"])
    sizes = ordered.groupby("id", sort=False).size()
    return (
        sizes.index.to_numpy(),
        sizes.to_numpy(),
        ordered["time"].to_numpy(),
        ordered[["a", "b"]].to_numpy(),
    )


def from_long() -> Iterator[Row]:
    """Time 10 M shuffled lines of two channels, with ids that are numbers and that are text."""
    import pandas as pd

    rng = np.random.default_rng(0)
    numbers, steps = np.divmod(rng.permutation(SERIES * LENGTH), LENGTH)
    a, b = rng.standard_normal((2, len(steps)))
    times = np.datetime64("2024-01-01", "ns") + steps * np.timedelta64(1, "h")
    names = np.array([f"sensor-{number}" for number in range(SERIES)], object)
    for kind, ids in ("numbers", numbers), ("text", names[numbers]):
        frame = pd.DataFrame({"id": ids, "time": times, "a": a, "b": b})
        seconds, t = timed(
            lambda f=frame: dr.from_long(f, id="id", order="time", values=["a", "b"]), runs=3
        )
        peer, theirs = timed(lambda f=frame: by_hand(f), runs=3)
        ticks = t["time"].values.view("M8[ns]")
        ours = t.row_attrs["id"], t["time"].lengths(), ticks, t["values"].values
        assert all(map(np.array_equal, ours, theirs))
        rates = len(frame) / seconds, "pandas", len(frame) / peer
        yield Row(f"`from_long`, ids as {kind}", seconds, *rates, unit=per_second("lines"))
