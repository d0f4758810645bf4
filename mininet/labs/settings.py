"""Says where the checkout is, and where its labs leave their files."""

import os
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
OUTPUT = "FIBMIRROR_LAB_OUTPUT"


def output() -> Path:
    return Path(os.environ.get(OUTPUT) or PROJECT / "build/lab").absolute()
