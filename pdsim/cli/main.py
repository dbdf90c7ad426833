"""The `pdsim` command. Each subcommand is one function in a file of its own."""

import errno
import sys
import traceback
from contextlib import nullcontext
from importlib import import_module
from typing import Annotated

import typer

from pdsim.cli.output import give_up, reserve_stdout, say
from pdsim.core.errors import InputError

# In the order of --help. Only the command that is called gets imported.
COMMANDS = {
    "run": "pdsim.cli.run:run",
    "fuzz": "pdsim.cli.fuzz:fuzz",
    "check": "pdsim.cli.check:check",
    "confirm": "pdsim.cli.confirm:confirm",
    "differ": "pdsim.cli.differ:differ",
    "sweep": "pdsim.cli.sweep:sweep",
    "calibrate": "pdsim.cli.calibrate:calibrate",
    "validate": "pdsim.cli.validate:validate",
    "serve": "pdsim.cli.serve:serve",
    "triage": "pdsim.cli.triage:triage",
    "describe": "pdsim.cli.describe:describe",
    "init": "pdsim.cli.init:init",
    "list": "pdsim.cli.list:list_scenarios",
    "setup": "pdsim.cli.setup:setup",
    "doctor": "pdsim.cli.doctor:doctor",
    "schema": "pdsim.cli.schema:schema",
}

BAD_INPUT = 2
INTERNAL_ERROR = 70  # Python's own 1 would read as a finding
INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> None:
    """Always ends with SystemExit."""
    arguments = sys.argv[1:] if arguments is None else arguments
    wants_json = "--json" in arguments and {"-h", "--help"}.isdisjoint(arguments)
    try:
        with reserve_stdout() if wants_json else nullcontext():
            _app(arguments)(arguments, prog_name="pdsim")
    except InputError as error:
        say(f"error: {error}")
        sys.exit(BAD_INPUT)
    except MemoryError:
        say("error: memory ran out; use fewer requests or ranks")
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            give_up(sys.stdout)
            say(f"error: cannot write {error.filename or 'the output'}: {error.strerror}")
            sys.exit(BAD_INPUT)
        say(f"{traceback.format_exc()}error: this is a bug in pdsim, or in a patch named above")
        sys.exit(INTERNAL_ERROR)


def _app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:
        module, function = COMMANDS[name].split(":")
        app.command(name)(getattr(import_module(module), function))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pdsim {version('pdsim-testbed')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """A simulation-first testbed for prefill/decode disaggregated LLM serving.

    Exit status: 0 verdict ok, 1 a finding, 2 bad input or a missing backend, 3 inconclusive.
    """
