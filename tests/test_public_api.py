"""The documented names and their signatures, which programs rely on, match a pinned list.

A name is public if the manual shows it: on the API reference page, as a setting, or as a command.
Everything else is private. To change the list, run ``python -m tests.test_public_api``. That
rewrites it, and prints a line with its digest to put beside your entry in CHANGELOG.md.
"""

import contextlib
import hashlib
import importlib
import inspect
import io
import itertools
import re
import runpy
from pathlib import Path

import dask
import pytest

from distrag.cli import main

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests" / "fixtures" / "public-api.txt"

# Users get objects of the other classes from distrag, so their constructors are private.
MADE_BY_USERS = {"ArrayOfRagged", "Batches", "CSR", "Ragged", "RaggedShape", "Store"}
MADE_BY_USERS |= {"FixedRange", "KaldiCodec", "DTW", "MSM", "SoftDTW", "TWE"}
MADE_BY_USERS |= {"KNeighborsClassifier", "KNeighborsRegressor", "KNeighborsTransformer"}
MADE_BY_USERS |= {"TimeSeriesKMeans"}


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def described(name, value):
    """Return the name, with the parameters if it is a function of distrag's."""
    if not (inspect.isroutine(value) and getattr(value, "__module__", "").startswith("distrag")):
        return name
    signature = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def members(cls):
    """Yield the names of the members that the reference page shows for a class."""
    options = runpy.run_path(str(ROOT / "docs" / "conf.py"))["autodoc_default_options"]
    hidden = options["inherited-members"].split(", ")
    for base in itertools.takewhile(lambda base: base.__name__ not in hidden, cls.__mro__):
        if base.__module__.partition(".")[0] in ("builtins", "sklearn"):
            continue
        is_ours = base.__module__.startswith("distrag")
        for name in {*vars(base), *inspect.get_annotations(base)}:
            if name.endswith("_request"):  # scikit-learn adds these to its subclasses.
                continue
            if not name.startswith("_") and (is_ours or getattr(base, name).__doc__):
                yield name
    if cls.__name__ in MADE_BY_USERS:
        yield "__init__"


def reference_page():
    for module_name in re.findall(r"automodule:: (\S+)", read("docs/api.rst")):
        yield module_name
        module = importlib.import_module(module_name)
        for name in module.__all__:
            path, value = f"{module_name}.{name}", getattr(module, name)
            if hasattr(value, "_fields"):  # programs unpack a named tuple, so the order matters
                yield f"{path} = ({', '.join(value._fields)})"
            else:
                yield described(path, value)
            if inspect.isclass(value):
                yield from (
                    described(f"{path}.{m}", getattr(value, m, None)) for m in members(value)
                )


def help_text(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def commands():
    for command in re.search(r"{(.*?)}", help_text())[1].split(","):
        options = re.findall(r"^  (-.*?)(?:  |$)", help_text(command), re.MULTILINE)
        flags = re.findall(r"(?<!\S)-[\w-]+", " ".join(options))
        flags = set(flags) - {"-h", "--help"}
        yield f"command: distrag {command} {' '.join(sorted(flags))}"


def documented():
    settings = (
        f"setting: distrag.{key}"
        for tree in dask.config.defaults
        for key in tree.get("distrag", ())
    )
    return sorted({*reference_page(), *commands(), *settings})


def changelog_line():
    return f"<!-- public-api.txt: {hashlib.sha256(read(PINNED).encode()).hexdigest()[:8]} -->"


def test_the_documented_names_and_signatures_are_those_of_the_list():
    pytest.importorskip("torch")
    assert documented() == read(PINNED).splitlines(), __doc__


def test_the_pages_of_the_manual_use_only_listed_names():
    listed = set(re.findall(r"^distrag[\w.]*", read(PINNED), re.MULTILINE))
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = read(page)
        shown = {f"distrag{name}" for name in re.findall(r"\bdr((?:\.\w+)+)", text)}
        for module, names in re.findall(r"from (distrag[\w.]*) import (.+)", text):
            shown |= {f"{module}.{name}" for name in names.split(", ")}
        assert shown <= listed, page.name


def test_the_list_changes_only_beside_a_changelog_entry():
    latest = re.search(r"<!-- public-api.txt: .* -->", read("CHANGELOG.md"))[0]
    assert latest == changelog_line(), "Describe the change in CHANGELOG.md, and update this line."


if __name__ == "__main__":
    PINNED.write_text("\n".join(documented()) + "\n", encoding="utf-8")
    print(f"Describe the change in CHANGELOG.md, and there update the line\n{changelog_line()}")
