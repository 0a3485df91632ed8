"""Operands are paired by position, unless their keys say that they are other rows."""

import numpy as np
import pytest

import distrag as dr
from tests.samples import assert_same

A = dr.Ragged.from_rows(np.arange(24.0).reshape(6, 2, 2), row_attrs={"key": list("abcdef")})
MESSAGE = r"'a' would be paired with 'f'.*dr\.align.*with_row_attrs\(key=None\)"

FORMS = {
    "memory": lambda a, b: (a, b),
    "lazy": lambda a, b: (dr.from_ragged(a), dr.from_ragged(b)),
    "other cuts": lambda a, b: (dr.from_ragged(a, npartitions=2), dr.from_ragged(b, npartitions=3)),
    "lazy first": lambda a, b: (dr.from_ragged(a, npartitions=2), b),
    "lazy second": lambda a, b: (a, dr.from_ragged(b, npartitions=2)),
}


def computed(result):
    return result.compute(scheduler="sync") if hasattr(result, "compute") else result


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "job",
    [
        lambda a, b: a - b,
        lambda a, b: dr.where(a.with_row_attrs(key=None) > 3, a, b),
        lambda a, b: a[(b > 3).any(axis=2)],
        lambda a, b: dr.concatenate([a, b], axis=1),
        lambda a, b: dr.concatenate([a, b], axis=2),
        lambda a, b: dr.stack([a, b], axis=1),
    ],
)
def test_rows_with_other_keys_are_not_paired(device, form, job):
    a, b = FORMS[form](A.to(device), A[::-1].to(device))
    with pytest.raises(ValueError, match=MESSAGE.replace("'a'", "'.'").replace("'f'", "'.'")):
        computed(job(a, b))
    assert_same(computed(job(*dr.align(a, b))), job(A, A))
    by_position = computed(job(a, b.with_row_attrs(key=None)))
    assert_same(by_position, job(A, A[::-1].with_row_attrs(key=A.row_attrs["key"])))


@pytest.mark.parametrize(
    "job",
    [
        lambda a, b: a.with_row_attrs(n=b.lengths()),
        lambda a, b: a.with_row_attrs(n=b.lengths()).row_attrs["n"],
        lambda a, b: a[b.lengths() > 0],
        lambda a, b: (a - b.mean(axis=1, keepdims=True)).sum(),
        lambda a, b: a.map_partitions(lambda x, y: x, b),
        lambda a, b: dr.RaggedCollection.from_padded(a.to_padded(2), b.lengths()),
        lambda a, b: dr.dtw.cdist(a - b, a),
    ],
)
def test_nor_are_results_for_each_row(device, job):
    a = dr.from_ragged(A)
    with pytest.raises(ValueError, match=MESSAGE):
        computed(job(a, a[::-1]))


def test_keys_can_be_replaced(device):
    renamed = dr.from_ragged(A, npartitions=2).with_row_attrs(key=list("uvwxyz"))
    assert renamed.compute().row_attrs["key"].tolist() == list("uvwxyz")


def test_the_cells_of_a_matrix_are_keys_too(device):
    m = dr.CSR.from_dense(np.eye(3), row_attrs={"obs_names": list("xyz")}).to(device)
    lazy = dr.from_csr(m)
    for job in (
        lambda: m + m[::-1],
        lambda: lazy + m[::-1],
        lambda: lazy.T @ lazy[::-1].sum(axis=1),
    ):
        with pytest.raises(ValueError, match=r"dr\.align\(a, b, by='obs_names'\)"):
            computed(job())


def test_the_check_reads_only_keys(device, read):
    a, b = (dr.from_ragged(A).to_zarr(name) for name in ("a.zarr", "b.zarr"))
    assert read((a - b).compute)["values"] == 2 * read(a.compute)["values"]
    assert "row_attr" not in read((a - a.mean(axis=1, keepdims=True)).sum().compute)


@pytest.mark.parametrize("pick", [lambda x: x, lambda x: x[[0, 4, 2]], lambda x: x[:2]])
def test_the_same_rows_under_new_keys_are_not_paired(device, pick):
    x = dr.from_ragged(A.to(device), npartitions=2)
    renamed = x.with_row_attrs(key=list("fedcba"))
    with pytest.raises(ValueError, match="would be paired with"):
        computed(pick(x) + pick(renamed))
