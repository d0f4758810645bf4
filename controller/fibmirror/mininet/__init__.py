"""Offers `Router`, a Mininet node that forwards with fibmirror."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fibmirror.mininet.router import Router

__all__ = ["Router"]


def __getattr__(name: str) -> object:
    """Mininet is imported only for the node, so that the other modules work without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fibmirror.mininet import installation

    installation.load_mininet()
    from fibmirror.mininet.router import Router

    return Router
