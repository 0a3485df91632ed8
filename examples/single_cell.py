"""From single-cell counts to principal components, out of core.

With no argument it makes up the counts of four types of cell.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

import distrag as dr


def made_up_counts(cells: int = 4000, genes: int = 3000) -> scipy.sparse.csr_array:
    """Draw each cell's counts from its type's profile, at a depth of its own."""
    rng = np.random.default_rng(0)
    profiles = rng.gamma(0.3, 0.3, genes) * rng.lognormal(0, 0.7, (4, genes))
    depths = rng.lognormal(0, 0.8, (cells, 1))
    return scipy.sparse.csr_array(rng.poisson(profiles[rng.integers(4, size=cells)] * depths))


def most_variable(counts: dr.CSRCollection, least_genes: int, kept: int) -> dr.CSRCollection:
    """Filter the cells, normalise them, and keep the genes that vary most, after one pass."""
    cells = counts[counts.count_nonzero(axis=1) >= least_genes]
    logs = cells.astype("float32").normalize(total=10_000).log1p()
    variances = logs.var(axis=0).compute()
    return logs[:, np.sort(np.argsort(variances)[-kept:])]


def analyse(matrix: scipy.sparse.sparray, folder: Path, least_genes: int) -> None:
    """Store the counts, and report their leading components."""
    counts = dr.from_scipy(matrix, npartitions=4).to_zarr(folder / "counts.zarr")
    # PCA makes several passes, so it gets a store of just what it needs.
    chosen = most_variable(counts, least_genes, 500).to_zarr(folder / "chosen.zarr")
    found = dr.pca(chosen, 5)
    scores = found.scores.to_zarr(folder / "scores.zarr")
    print(f"{len(chosen)} of {len(counts)} cells, {chosen.shape[1]} of {counts.shape[1]} genes")
    print("Share of the variance:", *(f"{share:.1%}" for share in found.explained_variance_ratio))
    print("Scores of the first cell:", scores[0].compute().round(2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mtx", nargs="?", help="a Matrix Market file of genes by cells, as 10x has")
    parser.add_argument("--least-genes", type=int, default=15, help="that a cell must express")
    options = parser.parse_args()
    matrix = scipy.io.mmread(options.mtx, spmatrix=False).T if options.mtx else made_up_counts()
    with tempfile.TemporaryDirectory() as folder, dr.local_cluster():
        analyse(matrix, Path(folder), options.least_genes)
