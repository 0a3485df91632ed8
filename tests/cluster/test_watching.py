"""What the dashboard and a notebook show."""

import time

import dask
import numpy as np
import pytest
from dask.utils import key_split
from distributed import get_task_stream, span

import distrag as dr
from tests.samples import keyed, series


@pytest.mark.cluster
def test_tasks_have_names_spans_and_phases(client, device):
    def spans(dask_scheduler):
        children = dask_scheduler.extensions["spans"].spans_search_by_name["job",][-1].children
        return {s.name[-1]: {key[2] for key in s.cumulative_worker_metrics} for s in children}

    rows = dr.Ragged.from_rows(series(0, [300] * 2000))
    with span("job"), get_task_stream(client) as stream:
        x = dr.from_ragged(rows, npartitions=2).to_zarr("x.zarr")
        dr.dtw.knn(x[:2], x.standardize())[0].compute()
        list(x.iter_partitions())
        kept = x.persist()
        kept.row_attrs, kept.sum().compute()
    names = {key_split(task["key"]) for task in stream.data}
    assert {"from-ragged-write", "read-standardize-dtw"} < names

    expected = {
        "distrag.to_zarr": {"distrag-write"},
        "distrag.iter_partitions": {"distrag-read"}
        | ({"distrag-copy"} if device == "cuda" else set()),
        "distrag.persist": {"distrag-read", "distrag-kernels"},
    }
    for _ in range(300):  # metrics come with the heartbeats
        found = client.run_on_scheduler(spans)
        if all(phases <= found[name] for name, phases in expected.items()):
            break
        time.sleep(0.1)
    assert {name: found[name] & phases for name, phases in expected.items()} == expected
    assert "distrag.compute" in found


def wait_for_the_bar():
    time.sleep(1.2)  # it appears after a second


def test_only_long_work_shows_a_bar(capsys):
    with dask.config.set(scheduler="threads"):
        with dr.progress():
            dask.delayed(abs)(1).compute()
        assert capsys.readouterr().err == ""
        with dr.progress("sums"):
            wait_for_the_bar()
            dask.compute(*map(dask.delayed(abs), range(3)))
    assert capsys.readouterr().err.split("\r")[-1].startswith(f"sums [{'#' * 30}] 3 of 3 tasks")


@pytest.mark.cluster
def test_the_bar_counts_tasks_or_partitions(client, capsys):
    x = dr.from_ragged(keyed(0, 9), npartitions=3)
    for job, counts in ((dask.compute, "4 of 4 tasks"), (list, "3 of 3 partitions")):
        with dr.progress():
            wait_for_the_bar()
            job(x)
        assert counts in capsys.readouterr().err.split("\r")[-1]


def test_users_text_is_escaped_in_html(device):
    attrs = {"<b>": ["<script>x</script>", "a&b"]}
    r = dr.Ragged.from_rows([[1], [2, 3]], row_attrs=attrs).to(device)
    m = dr.CSR.from_dense(np.eye(2)).with_col_attrs(**attrs).to(device)
    assert "&lt;script&gt;x&lt;/script&gt;" in r._repr_html_()
    x = dr.from_ragged(r, npartitions=2)
    for shown in (
        r,
        m,
        m.T,
        x,
        x[x.lengths() > 1],
        x.sum(axis=1),
        dr.from_csr(m),
        dr.from_csr(m).T,
    ):
        page = shown._repr_html_()
        assert ("&lt;b&gt;" in page, "<b>" in page, "<script" in page) == (True, False, False)
    assert "(2, ragged)" in x._repr_html_()
