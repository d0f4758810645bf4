"""Compiles the P4 that a lab is to run, when it is not what the package ships."""

from pathlib import Path

from rich.console import Console

from labs import settings


def current(own: Path | None, console: Console) -> Path | None:
    from fibmirror.compiler import bmv2

    return bmv2.current(own, settings.output("pipeline"))
