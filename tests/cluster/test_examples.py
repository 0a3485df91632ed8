"""The scripts in examples/, each of which starts a cluster."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.cluster.forking import ROOT, quick_workers

pytestmark = pytest.mark.cluster


@pytest.fixture
def run_example(device, monkeypatch, capsys):
    """Return a function that runs a script as ``__main__``, and returns what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with quick_workers(device):
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_demo_on_a_users_files(run_example):
    Path("train.csv").write_text("up,1,2,3\ndown,3,2,1\n")
    Path("test.tsv").write_text("up\t1\t1\t3\nup\t3\t1\tNaN\n")
    output = run_example("classify.py", "train.csv", "test.tsv")
    assert output.splitlines()[-1] == "1 of 2 labels wrong (50.00%)"


@pytest.mark.filterwarnings("ignore:Sending large graph")  # its matrix starts on the client
def test_the_single_cell_example(run_example):
    output = run_example("single_cell.py")
    shares = [float(share) for share in re.findall(r"([\d.]+)%", output)]
    assert len(shares) == 5
    assert shares == sorted(shares, reverse=True)
    assert "500 of 3000 genes" in output


def test_the_speech_example(run_example):
    pytest.importorskip("matplotlib.figure")
    output = run_example("keyword_search.py")
    assert len(re.findall(r"(\w+) in recording\d+-\1,", output)) == 3
    assert Path("alignment.png").read_bytes().startswith(b"\x89PNG")


def test_the_speech_corpus_example(run_example, real_data):
    for module in "soundfile", "transformers":
        pytest.importorskip(module)
    folder = real_data / "audio" / "read"
    output = run_example("speech_corpus.py", str(folder), "narrative")
    lines = [line.split() for line in Path("words.ctm").read_text().splitlines()]
    texts = (line.split()[1:] for line in (folder / "text").read_text().splitlines())
    assert [line[4] for line in lines] == [word for words in texts for word in words]
    ((key, _, start, _, _),) = (line for line in lines if line[4] == "NARRATIVE")
    assert re.findall(r"NARRATIVE: (\S+), (\S+) to", output)[0] == (key, start[:-1])
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 10
    assert losses[-1] < losses[0]
