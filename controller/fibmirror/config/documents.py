"""Reads the files that users write, with errors that name the file."""

import json
import re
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
_QUOTED_LENGTH = 24
_TOML_POSITION = re.compile(r"\(at line (\d+), column (\d+)\)$")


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
    text = read_text(path)
    try:
        document = tomllib.loads(text)
        _check(document, _DEEPEST)
    except (ValueError, RecursionError) as error:
        position = _TOML_POSITION.search(str(error))
        found = _found(text, int(position[1]), int(position[2])) if position else ""
        raise FibmirrorError(f"{path} is not valid TOML: {error}{found}") from None
    return document


def explain_json(error: json.JSONDecodeError) -> str:
    """Says what the parser expected, and what the file has there."""
    if not error.doc.strip():
        return "the file is empty"
    return error.msg + _found(error.doc, error.lineno, error.colno)


def _found(text: str, line: int, column: int) -> str:
    """Quotes with escapes, since a pasted no-break space or curly quote looks right."""
    rest = text.split("\n")[line - 1][column - 1 :]
    return f"; found {rest[:_QUOTED_LENGTH]!a}" if rest else ""


def _check(value: object, depth: int) -> None:
    """The parser takes dotted keys and numbers that are too long for Python to print."""
    if depth < 0:
        raise ValueError(f"it is nested over {_DEEPEST} deep")
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("a number has over 64 bits")
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check(inner, depth - 1)
