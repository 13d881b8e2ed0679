"""The ``tierstore`` command: finds the subcommand, and turns a mistake into one sentence."""

import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from tierstore._base.errors import TierStoreError
from tierstore._cli.output import print_error

COMMANDS = {
    "replay": ("planning", "Compare placement policies on a trace, or a built-in generated one."),
    "analyze": ("planning", "Show each table's skew, drift, and hit share against DRAM size."),
    "plan": ("planning", "Find the least DRAM, and the settings, that reach a target."),
    "convert": ("traces", "Write any trace in the native format."),
    "generate": ("traces", "Write a seeded, generated trace in the native format."),
    "share": ("share", "Own a saved store, for other processes to attach to."),
    "doctor": ("doctor", "Show this machine's memory tiers and what the kernel uses."),
    "calibrate": ("calibrate", "Measure this machine's tiers into a hardware profile."),
    "pim": ("pim", "Model pooling on processing-in-memory modules."),
}
"""Each command's module and summary. The module has ``PlanCommand`` for ``plan``, and so on: a
dataclass of flags to call. A module of one command may have a function ``command`` instead."""

EXIT_MISTAKE = 2


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line and exit."""
    sys.exit(run(sys.argv[1:] if arguments is None else arguments))


def run(arguments: Sequence[str]) -> int:
    """Run the command line and return its exit status."""
    arguments = list(arguments) or ["--help"]
    try:
        status = _build(arguments[0])(arguments, prog_name="tierstore", standalone_mode=False)
    except Exception as error:
        if (sentence := _describe(error)) is None:
            raise
        print_error(sentence)
        return EXIT_MISTAKE
    return status if isinstance(status, int) else 0


class _Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        # Older releases of Typer escape "[default: 1]" for Rich, even where Rich prints nothing.
        return super().get_help(ctx).replace("\\[", "[")


def _build(invoked: str) -> typer.Typer:
    app = typer.Typer(
        # Called from within Typer, which ends quietly on Ctrl-C or a closed pipe.
        result_callback=lambda command, version: command and command(),
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name, (module, summary) in COMMANDS.items():
        # Importing every command would load Numba, Arrow and Matplotlib just to print the help.
        if name == invoked:
            names = vars(importlib.import_module(f"tierstore._cli.{module}"))
            app.command(name, cls=_Command)(names.get(f"{name.title()}Command") or names["command"])
        else:
            app.command(name, short_help=summary)(_misplaced)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tierstore {importlib.metadata.version('tierstore')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", is_eager=True, callback=_print_version),
    ] = False,
) -> None:
    """Embedding tables in pages across DRAM and CXL memory."""


def _misplaced() -> None:
    raise typer.BadParameter("the command must be the first argument")


def _describe(error: Exception) -> str | None:
    """Return what to tell the user of a mistake, or None for a bug, whose traceback matters."""
    if isinstance(error, TierStoreError):
        return str(error)
    if isinstance(error, OSError):
        reason = error.strerror or str(error)
        return reason if error.filename is None else f"{error.filename}: {reason}"
    if isinstance(error, MemoryError):
        return f"out of memory: {error}" if str(error) else "out of memory"
    # Usage errors are Click's in some releases of Typer and its own in others.
    if callable(format_message := getattr(error, "format_message", None)):
        return str(format_message())
    return None
