"""Implements `compile`, which builds the pipeline with a user's own P4 in it."""

from pathlib import Path
from typing import Annotated

import typer

from fibmirror.errors import BadSettings


def compile(
    folder: Annotated[
        Path | None, typer.Argument(help="Your .p4 files. Without it, the pipeline is ours alone.")
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the folder for `run --pipeline` goes.")
    ] = Path("pipeline"),
    target: Annotated[
        str, typer.Option(help="bmv2, or a Tofino chip and profile such as tofino2-fabric.")
    ] = "bmv2",
    p4c: Annotated[str, typer.Option(metavar="PATH", help="The compiler.")] = "p4c",
) -> None:
    """Compile the P4 pipeline with your own P4 in its hooks."""
    from fibmirror.compiler import bmv2, sources, tofino

    builds = {build.name: build for build in tofino.BUILDS}
    if target != "bmv2" and target not in builds:
        raise BadSettings(f"--target is {target}, and must be one of bmv2, {', '.join(builds)}")
    with sources.overlaid(folder) as tree:
        if build := builds.get(target):
            sources.warn_of_unused("tofino", tree, build.defines)
            print(tofino.build(p4c, build, out, tree).summary())
        else:
            sources.warn_of_unused("bmv2", tree)
            bmv2.build(p4c, out, tree)
    print(f"The pipeline is in {out}.")
