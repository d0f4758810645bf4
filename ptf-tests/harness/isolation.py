"""Gives each of a user's own tests a router with known routes, and undoes what the test did."""

from unittest import TestCase

import ptf

from fibmirror.kernel.values import Family
from harness.kernel import route
from harness.names import PORTS

_ROUTES = [route(f"198.18.{port}.0/24", f"eth{port}") for port in PORTS]


def isolated(test: type[TestCase]) -> type[TestCase]:
    """The same test under the same name. It need not inherit from any class of ours."""

    class Isolated(test):
        def __str__(self) -> str:
            return self.id().removesuffix(".runTest")

        def setUp(self) -> None:
            router = ptf.config["router"]
            # Only a new pipeline also clears registers, counters and meters.
            self.addCleanup(router.connect, empty=True)
            router.reset()
            for step in _ROUTES:
                for family in Family:
                    step.apply(router.state, family)
            router.mirror()
            self.dataplane = ptf.dataplane_instance
            self.dataplane.flush()
            super().setUp()

    for name in ("__module__", "__name__", "__qualname__"):
        setattr(Isolated, name, getattr(test, name))
    return Isolated
