"""The errors that reach an operator. Each message is one line: the cause, then the remedy."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class FibmirrorError(Exception):
    """Something that the operator can put right."""


class CompilerError(FibmirrorError):
    """The message quotes a compiler, and so has several lines."""


class BadSettings(FibmirrorError):
    """Trying again cannot help, which exit status 2 tells a service manager."""


class TargetError(FibmirrorError):
    """The data plane is unreachable or refused a write, so its contents are unknown."""


class TableFull(TargetError):
    """The data plane refused an entry as if its table were full, and still takes other writes."""


@contextmanager
def as_bad_settings() -> Iterator[None]:
    """For a block that reads nothing but the flags and the files that they name."""
    try:
        yield
    except FibmirrorError as error:
        raise BadSettings(error) from None


def internal(error: Exception) -> str:
    """One line for a fault of our own, with the place that a report of it needs."""
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "/".join(frame.filename.split("/")[-2:])
    return f"internal error at {place}:{frame.lineno} ({type(error).__name__}: {error})"


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    """The message for a name that is not among the known ones."""
    from difflib import get_close_matches

    if close := get_close_matches(name.lower(), known, 1):
        return f"{name!r} is not a {kind}; did you mean {close[0]}?"
    return f"{name!r} is not a {kind}; use one of {', '.join(known)}"
