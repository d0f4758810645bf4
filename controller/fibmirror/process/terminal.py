"""Escapes text for a terminal or the log, and sets the log up.

Anyone who can make a link chooses its name, and it may hold control characters or bytes that are
not UTF-8. Whatever is not printable is shown as an escape, and so stays text.
"""

import logging
import os
import time
from collections import deque

_RAW_BYTES = range(0xDC80, 0xDD00)  # as Python holds those that were not UTF-8


def escape(text: str) -> str:
    """One line, with no control, formatting or direction character."""
    return text if text.isprintable() else "".join(map(_escape, text))


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    if ord(character) in _RAW_BYTES:
        return f"\\x{ord(character) & 0xFF:02x}"
    return character.encode("unicode_escape").decode()


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape(super().formatMessage(record).rstrip("\n"))

    def format(self, record: logging.LogRecord) -> str:
        """A traceback keeps its lines."""
        return "\n".join(map(escape, super().format(record).split("\n")))


def start_logging() -> None:
    # The journal stamps each line itself.
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(stamp + "%(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


class Throttle(logging.Filter):
    """Lets so many records pass in any period."""

    def __init__(self, lines: int, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds
        self._passed: deque[float] = deque(maxlen=lines)

    def filter(self, record: logging.LogRecord) -> bool:
        now, passed = time.monotonic(), self._passed
        if len(passed) == passed.maxlen and now - passed[0] < self._seconds:
            return False
        passed.append(now)
        return True
