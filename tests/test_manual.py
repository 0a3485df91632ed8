"""The manual's plain Python blocks, which need files or a server. The others are doctests."""

import re
from pathlib import Path

import numpy as np

import distrag as dr
from tests.samples import assert_same, keyed

ROOT = Path(__file__).parent.parent
BLOCKS = [
    (page.name, code)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


def test_every_block_has_a_test_here():
    assert [page for page, _ in BLOCKS] == ["design.md", "files.md", "store.md"]


def test_the_rule_in_the_design_is_the_real_one():
    page = (ROOT / "docs" / "design.md").read_text(encoding="utf-8")
    excerpts = re.findall(r"```\w+\n(?://|#) (kernels/\S+)\n(.*?)```", page, re.DOTALL)
    assert len(excerpts) == 2
    for path, code in excerpts:
        source = (ROOT / "distrag" / path).read_text(encoding="utf-8")
        assert set(code.splitlines()) <= set(source.splitlines())


def test_a_folder_from_10x(real_data, monkeypatch):
    monkeypatch.chdir(real_data / "10x" / "filtered_feature_bc_matrix")
    exec(dict(BLOCKS)["files.md"], names := {"dr": dr, "np": np})
    assert names["m"].row_attrs["obs_names"][0].endswith("-1")
    assert names["m"].col_attrs["var_names"][0].startswith("ENS")


def test_a_store_at_a_url(bucket):
    (url, options), rows = bucket, keyed(0, 5)
    code = dict(BLOCKS)["store.md"].replace("s3://bucket/x.zarr", url)
    exec(code, names := {"dr": dr, "x": dr.from_ragged(rows), "options": options})
    assert_same(names["x"].compute(), rows)
    assert names["x"].name.startswith("read")
