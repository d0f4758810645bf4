"""Gives each test a real kernel to scan for filters, in a namespace of its own."""

import select
import shutil
from contextlib import closing

import pytest

from fibmirror.kernel import prefix
from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink import links
from fibmirror.netlink.filters import Filters
from fibmirror.netlink.framing import Netlink
from system.filters.cases import PAIR


class Box:
    """A namespace with the links a and b, and a Filters that has already seen it clean."""

    def __init__(self, namespace, filters):
        self.namespace, self.filters = namespace, filters
        self.links = {}
        self.ip(PAIR)
        assert self.scan() == {}

    def ip(self, script):
        self.namespace.ip(script)
        with self.namespace.entered(), Netlink() as channel:
            self.links = {x.index: x for x in map(links.decode_link, links.dump(channel))}

    def run(self, *commands):
        for command in commands:
            if not shutil.which(command.split()[0]):
                pytest.skip(f"{command.split()[0]} is not installed")
            self.namespace.run(command)

    def scan(self):
        with self.namespace.entered():
            return names(self.filters.scan(self.links))

    def prefixes(self, reach, family):
        with self.namespace.entered():
            found = self.filters.scan(self.links).get((reach, 0, family), ())
        return {prefix.show(x) for each in found for x in each.prefixes}

    def first_scan(self):
        with self.namespace.entered(), closing(Filters()) as fresh:
            return names(fresh.scan(self.links))

    def announced(self):
        return bool(select.select(self.filters.filenos(), [], [], 0)[0]) and self.filters.changed()


@pytest.fixture
def box():
    with Namespace() as namespace, closing(Filters()) as filters:
        yield Box(namespace, filters)


def names(found):
    return {key: " and ".join(each.name for each in filters) for key, filters in found.items()}
