"""The ``distrag`` command: its parser, the options of all subcommands, and its error reports.

A subcommand is a function that takes the parsed options. Its name is the subcommand's name, and
its docstring is the help text.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import dask
from distributed import Client

import distrag as dr
from distrag.cli import convert, neighbours, scoring, stores, warmup
from distrag.cli.signals import run_until_signalled
from distrag.cli.terminal import printable
from distrag.formats.atomic_output import only_new_files

# The library's errors suggest Python arguments. These are the flags that stand for them.
_FLAGS = {
    "check_format": "--no-check-format",
    "header=": "--header or --no-header",
    "labels=False": "--no-labels",
    "labels='targets'": "--targets",
    "channel=": "--channel",
    "column=": "--column NAME or --columns A,B",
    "dtype=": "--dtype",
    "kind=": "--kind",
    "frame_shift=": "--frame-shift",
    "frame_shape=": "--frame-shape [COLUMN=]N",
    "on_error=": "--skip-damaged",
    "rate=": "--rate",
    "scp=": "--scp",
    "standardize=True": "--standardize-spans",
}


class _Parser(argparse.ArgumentParser):
    """A parser that refuses abbreviated options, and reports an error in one line."""

    def __init__(self, **options: Any) -> None:
        # An option that is added later could make an abbreviation in a user's script ambiguous.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See {self.prog} --help.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, or else in ``sys.argv``, and return its exit status."""
    options = _parser().parse_args(arguments)
    return run_until_signalled(lambda: _run(options))


def _run(options: argparse.Namespace) -> int:
    """Run a subcommand. Turn any exception into one line on standard error, and the status 1."""
    try:
        with _configured(options):
            options.run(options)
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has gone; keep the last flush quiet
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if options.traceback:
            raise
        message = error.args[0] if isinstance(error, KeyError) else str(error) or repr(error)
        _report("error", str(message), *getattr(error, "__notes__", ()))
        return 1
    return 0


def _report(kind: str, message: str, *notes: str) -> None:
    """Print an error or a warning in one line, with the flags for the arguments that it names."""
    words = " ".join([message, *notes]).split()
    if flags := [flag for argument, flag in _FLAGS.items() if argument in " ".join(words)]:
        words.append(f"(On the command line: {'; '.join(flags)}.)")
    print(f"distrag: {kind}:", *map(printable, words), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    shared = _Parser(add_help=False)
    add = shared.add_argument_group("running").add_argument
    add(
        "--scheduler",
        default=dask.config.get("scheduler-address", None),
        help="a Dask scheduler's address or file, or 'local' to start workers here; the default is "
        "DASK_SCHEDULER_ADDRESS, or else this process's threads",
    )
    add("--device", choices=("auto", "cuda", "cpu"), help="the default, auto, prefers a GPU")
    add("--partition-size", metavar="SIZE", help="the size of new partitions, such as 64MB")
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar during long work; by default, only on a terminal",
    )
    add("--traceback", action="store_true", help="show where an error came from")

    parser = _Parser(prog="distrag", description=dr.__doc__)
    parser.add_argument("--version", action="version", version=f"distrag {dr.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def new_command(run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        about = run.__doc__
        command = commands.add_parser(run.__name__, parents=[shared], help=about, description=about)
        command.set_defaults(run=run)
        return command

    for module in (convert, neighbours, scoring, stores, warmup):
        module.add_commands(new_command)
    return parser


@contextlib.contextmanager
def _configured(options: argparse.Namespace) -> Iterator[None]:
    """Apply the options that all subcommands share: Dask's settings, the scheduler, the bar."""
    given = {"distrag.device": options.device, "distrag.partition-size": options.partition_size}
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda text, *_: _report("warning", str(text))
        stack.enter_context(dask.config.set({k: v for k, v in given.items() if v is not None}))
        if getattr(options, "mode", None) == "w-":
            stack.enter_context(only_new_files())
        if options.scheduler == "local":
            stack.enter_context(dr.local_cluster())
        elif options.scheduler:
            kind = "scheduler_file" if options.scheduler.endswith(".json") else "address"
            if kind == "scheduler_file":
                Path(options.scheduler).stat()  # Dask would wait for a missing file for ever
            if not stack.enter_context(Client(**{kind: options.scheduler})).nthreads():
                print("distrag: the scheduler has no worker yet; waiting", file=sys.stderr)
        if options.progress is None:
            options.progress = sys.stderr.isatty()
        yield
