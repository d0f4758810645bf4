"""Turns saved results into the docs' tables and plots, or plots runs together. Needs no root."""

import argparse
import signal
import sys
from pathlib import Path

from bench import layout, plots, results
from fibmirror.errors import FibmirrorError


def _files(text: str) -> list[Path]:
    if not (files := [Path(name.strip()) for name in text.split(",") if name.strip()]):
        raise FibmirrorError("name the files of results, such as a.json,b.json")
    return files


def _compare(files: list[Path], folder: Path) -> list[Path]:
    runs = [results.load(path) for path in files]
    labels = [run.label for run in runs]
    return plots.draw(
        {
            run.label + (f" ({path})" if labels.count(run.label) > 1 else ""): run.rows
            for path, run in zip(files, runs, strict=True)
        },
        folder,
    )


def _merge(files: list[Path], folder: Path, saved: Path | None) -> list[Path]:
    run = results.merge(files)
    if saved:
        results.save(saved, run)
    drawn = plots.draw({run.label: run.rows}, folder)
    print(layout.markdown(run))
    return drawn


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("files", metavar="A.json,B.json", help="parts of one run, to be merged")
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument("--compare", action="store_true", help="they are runs to plot together")
    purpose.add_argument("--json", type=Path, metavar="FILE", help="where to save the merged run")
    parser.add_argument(
        "--plots", type=Path, metavar="DIR", help="by default beside the first file"
    )
    arguments = parser.parse_args(words)
    try:
        files = _files(arguments.files)
        if arguments.compare:
            drawn = _compare(files, arguments.plots or files[0].parent / "compare-plots")
        else:
            drawn = _merge(
                files, arguments.plots or files[0].parent / "report-plots", arguments.json
            )
    except FibmirrorError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    print("Plots:", *drawn, file=sys.stderr)
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.exit(main())
