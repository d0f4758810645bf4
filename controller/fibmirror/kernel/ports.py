"""Describes what a data plane can do on each link that it serves."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Port:
    """A link that a data plane serves, under the number that the data plane knows it by."""

    number: int
    strips_vlans: str = ""  # why tags may be hidden from the data plane, with the remedy
