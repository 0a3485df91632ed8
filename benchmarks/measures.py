"""The measures other than plain DTW, on the GPU if there is one, and on the CPU beside peers."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import dask
import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist

import distrag as dr
from benchmarks.measure import Row, cells, if_installed, random_rows, timed
from distrag.device import core_count, resolve_device, single_core, to_device, to_host
from distrag.metrics import DTW, MSM, TWE, Measure, SoftDTW
from tests import oracles

PEER_QUERIES = 1 << 14  # A slow side gets this many queries, against the whole corpus.


def has_gpu() -> bool:
    """Tell whether the suite runs on a GPU."""
    return resolve_device(dask.config.get("distrag.device")) == "cuda"


@contextlib.contextmanager
def on_the_cpu(*, one_core: bool) -> Iterator[None]:
    """Keep distrag on one core, or on all."""
    cores = single_core() if one_core else contextlib.nullcontext()
    with dask.config.set({"distrag.device": "cpu"}), cores:
        yield


def per_second(things: str) -> Any:
    """Return a unit for `Row`."""
    return lambda rate: f"{rate:,.0f} {things}/s"


def time_cdist(x: dr.Ragged, y: dr.Ragged, metric: Any) -> tuple[float, Any]:
    """Return the seconds that `cdist` takes, and a corner of its result."""
    return timed(lambda: to_host(dr.cdist(x, y, metric=metric)[-4:, -4:]))


def elastic() -> Iterator[Row]:
    """Time all pairs of rows of 100 to 500 frames."""
    for measure in DTW(penalty=1), SoftDTW(), MSM(), TWE():
        name = type(measure).__name__ + " with a penalty" * (measure._name == "dtw")
        for rows, channels in [(3000, 1), (1000, 13)] if has_gpu() else []:
            x, y = (random_rows(seed, rows, (100, 500), channels) for seed in (0, 1))
            seconds, corner = time_cdist(x.to("cuda"), y.to("cuda"), measure)
            check_elastic(corner, x, y, measure)
            work = f"{name}, GPU, {channels} channel{'s' * (channels > 1)}"
            yield Row(work, seconds, cells(x, y) / seconds)
        x, y = (random_rows(seed, 128, (100, 500)) for seed in (0, 1))
        with on_the_cpu(one_core=True):
            seconds, corner = time_cdist(x, y, measure)
        check_elastic(corner, x, y, measure)
        peer = aeon(x[-16:], y[-16:], measure, corner)
        yield Row(f"{name}, one core", seconds, cells(x, y) / seconds, "aeon", peer)


def check_elastic(corner: Any, x: dr.Ragged, y: dr.Ragged, measure: Measure) -> None:
    """Hold the last rows and columns of a matrix to the plain dynamic program."""
    options = {k: v for k, v in dataclasses.asdict(measure).items() if v is not False}
    expected = [[oracles.elastic(a, b, measure._name, **options) for b in y[-4:]] for a in x[-4:]]
    np.testing.assert_allclose(corner, expected, rtol=1e-4, atol=1e-2)


@if_installed
def aeon(x: dr.Ragged, y: dr.Ragged, measure: Measure, corner: Any) -> float:
    """Time its Numba distance matrix on one core, with the same default parameters."""
    from aeon.distances import pairwise_distance

    a, b = ([np.ascontiguousarray(row.T) for row in side] for side in (x, y))
    name = {"dtw": "adtw", "soft-dtw": "soft_dtw"}.get(measure._name, measure._name)
    seconds, matrix = timed(lambda: pairwise_distance(a, b, method=name), runs=3)
    np.testing.assert_allclose(abs(corner), matrix[-4:, -4:], rtol=1e-4, atol=1e-2)
    return cells(x, y) / seconds


def random_tokens(seed: int, rows: int, lengths: tuple[int, int], symbols: int) -> dr.Ragged:
    """Return rows of int32 tokens, with lengths spread evenly over a closed range."""
    rng = np.random.default_rng(seed)
    splits = np.cumsum([0, *rng.integers(*lengths, rows, endpoint=True)])
    return dr.Ragged(rng.integers(symbols, size=splits[-1], dtype=np.int32), splits)


def tokens() -> Iterator[Row]:
    """Time Levenshtein distances of all pairs, and error counts."""
    from rapidfuzz import distance, process

    def rapidfuzz(x: dr.Ragged, y: dr.Ragged) -> tuple[float, Any]:
        a, b = (["".join(map(chr, row + 48)) for row in side] for side in (x, y))
        return timed(lambda: process.cdist(a, b, scorer=distance.Levenshtein.distance))

    for symbols in (30, 50_000) if has_gpu() else ():
        x, y = (random_tokens(seed, 20_000, (50, 200), symbols) for seed in (0, 1))
        seconds, corner = time_cdist(x.to("cuda"), y.to("cuda"), "levenshtein")
        np.testing.assert_array_equal(corner, rapidfuzz(x[-4:], y[-4:])[1])
        yield Row(f"Levenshtein, GPU, {symbols:,} symbols", seconds, cells(x, y) / seconds)
    x, y = (random_tokens(seed, 800, (50, 200), 30) for seed in (0, 1))
    with on_the_cpu(one_core=True):
        seconds, corner = time_cdist(x, y, "levenshtein")
    peer, matrix = rapidfuzz(x, y)
    np.testing.assert_array_equal(corner, matrix[-4:, -4:])
    work = "Levenshtein, one core, 30 symbols"
    yield Row(work, seconds, cells(x, y) / seconds, "rapidfuzz", cells(x, y) / peer)
    yield from error_counts()


def error_counts() -> Iterator[Row]:
    """Time a million pairs of 20 words, of which the hypothesis has about a fifth wrong."""
    import kaldialign

    rng, x = np.random.default_rng(1), random_tokens(0, 10**6, (20, 20), 50_000)
    y = random_edits(x, rng)
    few = x[:20_000].tolist(), y[:20_000].tolist()
    peer, splits = timed(lambda: list(map(kaldialign.edit_distance, *few)))
    for device in ("cuda", "cpu") if has_gpu() else ("cpu",):
        sides = x.to(device), y.to(device)
        with on_the_cpu(one_core=True) if device == "cpu" else contextlib.nullcontext():
            seconds, counts = timed(lambda: list(map(to_host, dr.error_counts(*sides))))  # noqa: B023
        expected = [[split[kind] for split in splits] for kind in ("sub", "del", "ins")]
        np.testing.assert_array_equal(np.array(counts)[:, : len(splits)], expected)
        work = f"`error_counts`, {'GPU' if device == 'cuda' else 'one core'}"
        rates = len(x) / seconds, "kaldialign", len(splits) / peer
        yield Row(work, seconds, *rates, unit=per_second("pairs"))


def random_edits(x: dr.Ragged, rng: np.random.Generator) -> dr.Ragged:
    """Drop or repeat a tenth of the tokens, and replace another tenth."""
    repeats = rng.choice(3, len(x.values), p=[0.05, 0.9, 0.05])
    values = x.values.repeat(repeats)
    values[rng.random(len(values)) < 0.1] += 1
    return dr.Ragged(values, np.append(0, repeats.cumsum())[x.row_splits()])


def time_knn(queries: Any, corpus: Any, **options: Any) -> tuple[float, Any]:
    """Return the seconds that `knn` takes, with its results brought to the host."""
    return timed(lambda: list(map(to_host, dr.knn(queries, corpus, **options))), runs=3)


def dense_knn() -> Iterator[Row]:
    """Time the 15 neighbours of 500,000 rows of 50 values among themselves."""
    x, unit = np.random.default_rng(0).standard_normal((500_000, 50), np.float32), "queries"
    expected = np.sort(cdist(x[:8], x), axis=1)[:, :15]
    if has_gpu():
        seconds, (distances, _) = time_knn(*[to_device(x, "cuda")] * 2, k=15)
        np.testing.assert_allclose(distances[:8], expected, rtol=1e-5)
        rates = len(x) / seconds, "torch.cdist and topk", torch_knn(x)
        yield Row("Dense `knn`, GPU", seconds, *rates, unit=per_second(unit))
    queries = x[: PEER_QUERIES * core_count() // 8]
    with on_the_cpu(one_core=False):
        seconds, (distances, _) = time_knn(queries, x, k=15)
    np.testing.assert_allclose(distances[:8], expected, rtol=1e-5)
    rates = len(queries) / seconds, "scikit-learn", sklearn_knn(queries, x)
    yield Row(f"Dense `knn`, {core_count()} cores", seconds, *rates, unit=per_second(unit))


@if_installed
def torch_knn(x: np.ndarray) -> float:
    """Time blocks of 2,048 queries."""
    import torch

    corpus = torch.as_tensor(x, device="cuda")
    blocks = corpus[:PEER_QUERIES].split(2048)
    seconds, _ = timed(
        lambda: [torch.cdist(block, corpus).topk(15, largest=False)[1].cpu() for block in blocks]
    )
    torch.cuda.empty_cache()
    return PEER_QUERIES / seconds


@if_installed
def sklearn_knn(queries: np.ndarray, corpus: np.ndarray) -> float:
    """Time its brute force, which uses all cores."""
    from sklearn.neighbors import NearestNeighbors

    model = NearestNeighbors(n_neighbors=15, algorithm="brute").fit(corpus)
    return len(queries) / timed(lambda: model.kneighbors(queries), runs=3)[0]


def tf_idf(rows: int, entries: int, exponent: float, words: int = 100_000) -> Any:
    """Return unit rows with so many distinct words each, whose frequencies follow a power law."""
    rng, weights = np.random.default_rng(0), np.arange(1, words + 1) ** -exponent
    draws = rng.choice(words, (rows, 2 * entries), p=weights / weights.sum())
    distinct = [list(dict.fromkeys(row))[:entries] for row in draws.tolist()]
    columns = rng.permutation(words)[np.sort(distinct, axis=1)].ravel()
    values = rng.geometric(0.7, len(columns)) * (1 + np.log(rows / np.bincount(columns)[columns]))
    splits = np.arange(rows + 1) * entries
    matrix = scipy.sparse.csr_array((values, columns, splits), (rows, words), np.float32)
    return dr.CSR.from_scipy(matrix).normalize("l2")


def sparse_knn() -> Iterator[Row]:
    """Time the 10 neighbours by cosine of 200,000 TF-IDF rows of 60 entries among themselves."""
    for exponent, words in (1.0, "Zipf's law"), (0.0, "equally frequent words"):
        x, unit = tf_idf(200_000, 60, exponent), per_second("queries")
        queries = x[: PEER_QUERIES * core_count() // 8] if exponent else x
        products = (x[:8].to_scipy() @ x.to_scipy().T).toarray()
        expected = np.sort(1 - products, axis=1)[:, :10]
        peer = "sparse_dot_topn", sparse_dot_topn(queries, x)
        if has_gpu():
            seconds, (distances, _) = time_knn(*[x.to("cuda")] * 2, k=10, metric="cosine")
            np.testing.assert_allclose(distances[:8], expected, atol=1e-6)
            yield Row(f"Sparse `knn`, GPU, {words}", seconds, len(x) / seconds, *peer, unit=unit)
        with on_the_cpu(one_core=False):
            seconds, (distances, _) = time_knn(queries, x, k=10, metric="cosine")
        np.testing.assert_allclose(distances[:8], expected, atol=1e-6)
        work = f"Sparse `knn`, {core_count()} cores, {words}"
        yield Row(work, seconds, len(queries) / seconds, *peer, unit=unit)


@if_installed
def sparse_dot_topn(queries: dr.CSR, corpus: dr.CSR) -> float:
    """Time it on all cores, with the corpus already transposed and of unit length."""
    from sparse_dot_topn import sp_matmul_topn

    a, b = (scipy.sparse.csr_matrix(side.to_scipy()) for side in (queries, corpus.T.tocsr()))
    options = {"top_n": 10, "sort": True, "n_threads": core_count()}
    return len(queries) / timed(lambda: sp_matmul_topn(a, b, **options), runs=3)[0]
