"""Defines the error with which a script fails."""


class Divergence(Exception):
    """The router under fibmirror did not do as Linux did, or as the script said.

    Shrinking keeps the `kind`, so that it does not wander off to another fault.
    """

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind
