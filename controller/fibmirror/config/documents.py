"""Reads the files that users write, with errors that name the file."""

import sys
from pathlib import Path
from typing import Any

import webencodings

from fibmirror.errors import FibmirrorError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_DEEPEST = 16


def read_text(path: Path) -> str:
    """Takes UTF-8, and UTF-16 with a byte order mark, as Windows tools write it."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FibmirrorError(f"cannot read {path}: {error.strerror}") from None
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FibmirrorError(
            f"{path}, line {line}: not UTF-8 text; save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(read_text(path))
        _check(document, _DEEPEST)
    except (ValueError, RecursionError) as error:
        raise FibmirrorError(f"{path} is not valid TOML: {error}") from None
    return document


def _check(value: object, depth: int) -> None:
    """The parser takes dotted keys and numbers that are too long for Python to print."""
    if depth < 0:
        raise ValueError(f"it is nested over {_DEEPEST} deep")
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("a number has over 64 bits")
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check(inner, depth - 1)
