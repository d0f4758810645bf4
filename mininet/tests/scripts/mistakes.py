"""Prints the error of each router whose keywords are given as JSON on a line of input."""

import json
import sys

from mininet.net import Mininet

from fibmirror.errors import FibmirrorError
from fibmirror.mininet import Router

for line in sys.stdin:
    net, keywords = Mininet(controller=None), json.loads(line)
    try:
        has_link = keywords.pop("has_link", True)
        r1 = net.addHost("r1", cls=Router, **keywords)
        if has_link:
            net.addLink(r1, net.addHost("h1"))
        net.start()
        print("it started")
    except FibmirrorError as error:
        print(" ".join(str(error).split()))
    net.stop()
