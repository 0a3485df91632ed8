"""From 10x counts to an .h5ad file on which scanpy's Leiden and UMAP run as it is."""

import argparse

import numpy as np

import distrag as dr


def analyse(path: str, output: str, least_genes: int, top_genes: int) -> None:
    """Filter the cells and genes, and write their logarithms with components and neighbours."""
    counts = dr.read_10x(path).persist()
    is_mitochondrial = np.strings.startswith(np.strings.upper(counts.col_attrs["var_names"]), "MT-")
    genes, totals = counts.count_nonzero(axis=1), counts.sum(axis=1)
    mitochondrial = counts[:, is_mitochondrial].sum(axis=1)
    counts = counts.with_row_attrs(n_genes=genes, total_counts=totals)
    cells = counts[(genes >= least_genes) & (mitochondrial < 0.2 * totals)]
    cells = cells[:, cells.count_nonzero(axis=0).compute() >= 3]

    logs = cells.normalize(total=10_000).log1p().persist()
    variable = dr.highly_variable_genes(logs, top_genes)
    scores = dr.pca(logs[:, variable], 30, scale=True, max_value=10).scores.persist()
    graph = dr.neighbor_graph(scores, 15)

    logs = logs.with_col_attrs(highly_variable=variable)
    dr.write_anndata(logs, output, obsm={"X_pca": scores}, obsp=graph)
    print(f"{output}: {len(graph['distances'])} cells, {variable.sum()} variable genes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="Cell Ranger's folder of a matrix, or its .h5 file")
    parser.add_argument("output", nargs="?", default="cells.h5ad")
    parser.add_argument("--least-genes", type=int, default=200, help="that a cell must express")
    parser.add_argument("--top-genes", type=int, default=2000, help="how many variable genes")
    with dr.local_cluster():
        analyse(**vars(parser.parse_args()))
