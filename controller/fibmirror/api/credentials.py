"""Finds the token that the API asks for on TCP, in the same way for server and client."""

import os
import re
from pathlib import Path

from fibmirror.errors import FibmirrorError


def token(file: Path | None = None) -> str | None:
    """From the file, else the one that FIBMIRROR_TOKEN_FILE names, else FIBMIRROR_TOKEN."""
    from fibmirror.config import documents

    name = file or os.environ.get("FIBMIRROR_TOKEN_FILE")
    text = documents.read_text(Path(name)) if name else os.environ.get("FIBMIRROR_TOKEN", "")
    if not re.fullmatch("[!-~]*", text := text.strip()):
        raise FibmirrorError(f"{name or 'FIBMIRROR_TOKEN'} must hold one word of ASCII: the token")
    return text or None
