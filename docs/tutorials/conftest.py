"""Give each tutorial the files that it starts from."""

import runpy
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _sample_files(request, tmp_path):
    for module in "anndata", "matplotlib", "pandas", "sklearn", "soundfile":
        pytest.importorskip(module)
    script = Path(__file__).parents[2] / "examples" / "sample_files.py"
    runpy.run_path(str(script))["TUTORIALS"][request.path.stem]()
