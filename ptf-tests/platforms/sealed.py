"""Moves ptf into a namespace of its own, and starts the target there, as a ptf platform."""

import atexit
from contextlib import ExitStack

from fibmirror.errors import FibmirrorError
from fibmirror.mininet.namespace import Namespace
from fibmirror.process.terminal import escape
from harness import targets
from harness.wire import LINUX_SIDE


def platform_config_update(config):
    if config["platform_args"] not in targets.TARGETS:
        raise SystemExit(f"--platform-args must be one of {', '.join(targets.TARGETS)}")
    stack = ExitStack()
    atexit.register(stack.close)
    namespace = stack.enter_context(Namespace())
    stack.enter_context(namespace.entered())
    targets.lay_cables(namespace)
    try:
        config["router"], linux_sides = targets.TARGETS[config["platform_args"]](namespace)
    except FibmirrorError as error:
        raise SystemExit(f"ptf: {escape(str(error))}") from None
    stack.callback(config["router"].close)
    config["socket_recv_size"] = 2 * targets.MTU
    config["port_map"] = {}
    for port, link in linux_sides.items():
        config["port_map"][0, port] = targets.far_end(port)
        config["port_map"][0, LINUX_SIDE + port] = link
