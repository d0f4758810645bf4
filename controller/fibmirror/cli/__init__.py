"""Builds and runs the `fibmirror` command."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from fibmirror.cli import apply, compiling, controller, lab, questions
from fibmirror.cli.flags import Api
from fibmirror.errors import BadSettings, CompilerError, FibmirrorError
from fibmirror.process import terminal

_COMMANDS = (
    controller.run,
    controller.detach,
    questions.wait,
    questions.status,
    questions.lookup,
    questions.verify,
    questions.metrics,
    controller.doctor,
    apply.apply,
    lab.lab,
    compiling.compile,
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("fibmirror", version("fibmirror"))
        raise typer.Exit


def _before_any_command(
    api: Api = None,
    token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The API's token, for TCP. Default: FIBMIRROR_TOKEN."),
    ] = None,
    ca: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The CA of the API's certificate. Default: FIBMIRROR_CA."
        ),
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Mirror Linux's routes into a P4 switch or an XDP router."""
    for name, value in (("API", api), ("TOKEN_FILE", token_file), ("CA", ca)):
        if value:
            os.environ[f"FIBMIRROR_{name}"] = str(value)


def _app(first_word: str) -> typer.Typer:
    """Building every command takes longer than running `wait`, so a known one is built alone."""
    alone = [command for command in _COMMANDS if command.__name__ == first_word]
    app = typer.Typer(
        add_completion=not alone, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_before_any_command)
    for command in alone or _COMMANDS:
        app.command()(command)
    if not alone:
        from fibmirror.cli import nouns

        nouns.add_to(app)
    return app


def _fail(message: object, status: int) -> NoReturn:
    text = f"fibmirror: {message}"
    for line in text.splitlines() if isinstance(message, CompilerError) else (text,):
        print(terminal.escape(line), file=sys.stderr)
    sys.exit(status)


def main() -> None:
    words = sys.argv[1:] or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Each print is flushed, so that one which fails does so here and not at exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        sys.exit(_app(words[0])(args=words, standalone_mode=False))
    except FibmirrorError as error:
        _fail(error, 2 if isinstance(error, BadSettings) else 1)
    except OSError as error:
        sys.stdout = None
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error, 1)
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        # Typer does not export the class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        cause = error.format_message().rstrip(".?")
        command = getattr(getattr(error, "ctx", None), "command_path", "fibmirror COMMAND")
        _fail(f"{cause}; see `{command} --help`", 2)
