"""Waits for a condition, with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(condition: Callable[[], T | None], what: str, timeout: float = 30) -> T:
    """Returns the condition's first true value, or raises TimeoutError naming `what`."""
    started = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - started) > timeout:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        # A long wait means a slow machine, which polling would slow further.
        time.sleep(min(max(0.02, waited / 20), 0.5))
    return value
