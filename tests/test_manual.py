"""The manual's plain Python blocks, which need files or a server. The others are doctests."""

import re
import runpy
from pathlib import Path

import pytest

import distrag as dr
from tests.samples import assert_same, keyed

ROOT = Path(__file__).parent.parent
BLOCKS = [
    (page.name, code)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


def test_every_block_has_a_test_here():
    assert [page for page, _ in BLOCKS] == ["README.md", "cells.md", "design.md", "store.md"]


def test_the_rule_in_the_design_is_the_real_one():
    page = (ROOT / "docs" / "design.md").read_text(encoding="utf-8")
    excerpts = re.findall(r"```\w+\n(?://|#) (kernels/\S+)\n(.*?)```", page, re.DOTALL)
    assert len(excerpts) == 2
    for path, code in excerpts:
        source = (ROOT / "distrag" / path).read_text(encoding="utf-8")
        assert set(code.splitlines()) <= set(source.splitlines())


def test_the_readmes_search():
    pytest.importorskip("soundfile")
    runpy.run_path(str(ROOT / "examples" / "sample_files.py"))["speech"]()
    exec(dict(BLOCKS)["README.md"], names := {})
    assert sorted(names["rows"][0]) == [3, 11, 16]


def test_single_cells(real_data):
    anndata, folder = pytest.importorskip("anndata"), Path("filtered_feature_bc_matrix")
    folder.symlink_to(real_data / "10x" / folder)
    exec(dict(BLOCKS)["cells.md"], {"dr": dr})
    assert anndata.read_h5ad("cells.h5ad").obsm["X_pca"].shape[1] == 30


def test_a_store_at_a_url(bucket):
    (url, options), rows = bucket, keyed(0, 5)
    code = dict(BLOCKS)["store.md"].replace("s3://bucket/x.zarr", url)
    exec(code, names := {"dr": dr, "x": dr.from_ragged(rows), "options": options})
    assert_same(names["x"].compute(), rows)
    assert names["x"].name.startswith("read")
