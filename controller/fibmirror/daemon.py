"""Puts the controller's parts together for one namespace, for `run` and `detach`."""

import asyncio
import logging
import signal
import socket
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from fibmirror.api import listening
from fibmirror.config.options import Options
from fibmirror.config.ports import PortEdits, PortList
from fibmirror.errors import FibmirrorError, internal
from fibmirror.guard.client import GuardClient
from fibmirror.mirror.audit import Audit
from fibmirror.mirror.busy import BusyRoutes
from fibmirror.mirror.loop import Mirror
from fibmirror.mirror.monitor import TrafficMonitor, check_sampling
from fibmirror.mirror.service import MirrorService
from fibmirror.mirror.settings import LiveSettings
from fibmirror.netlink import links, lock
from fibmirror.netlink.framing import Netlink
from fibmirror.netlink.watcher import Watcher
from fibmirror.process import heap, resident, systemd
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.sync.target import config_for
from fibmirror.targets import factory

log = logging.getLogger(__name__)

_CAP_NET_ADMIN = 12
_API_SERVER = "fibmirror.api.server"


def run(options: Options, reread: Callable[[], Options] | None = None) -> None:
    """`reread` gives the options as a restart would have them, if there is a settings file."""
    # Until there is a loop to log it. The processes that we start inherit this.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with (
        _sole_controller(),
        listening.listen(options) as listeners,
        listening.listen_for_fpm(options) as fpm,
    ):
        try:
            asyncio.run(_serve(PortList.recall(options), reread, listeners, fpm))
        except FibmirrorError:
            raise
        except Exception as error:
            raise FibmirrorError(internal(error)) from None


def detach(options: Options, *, as_edited: bool = False) -> list[str]:
    """Returns what it did. With `as_edited` it follows `port add` and `port delete` too."""
    with _sole_controller():
        wanted = PortList.recall(options) if as_edited and options.ports else PortList(options)
        done = factory.detach(wanted)
        some = options.ports and not as_edited
        left = PortEdits.recall(options.target).without(options.ports) if some else PortEdits()
        left.keep(options.target)
        return done


@contextmanager
def _sole_controller() -> Iterator[None]:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    if not int(fields["CapEff"], 16) >> _CAP_NET_ADMIN & 1:
        raise FibmirrorError("changing a data plane needs CAP_NET_ADMIN; run as root or with sudo")
    with lock.sole_controller():
        yield


def _hash_seed(wanted: PortList) -> int:
    """Differs between routers, and is the same after a restart."""
    with Netlink() as channel:
        names = wanted.names_among(list(map(links.decode_link, links.dump(channel))))
        body = links.get(channel, names[0]) if names else None
    return zlib.crc32(links.decode_link(body).mac if body else b"")


async def _serve(
    wanted: PortList,
    reread: Callable[[], Options] | None,
    listeners: list[listening.Listener],
    fpm: socket.socket | None,
) -> None:
    options = wanted.options
    heap.manage()
    # A failover gives up the interpreter's lock at each system call, and must get it back from
    # whichever thread is decoding a dump.
    sys.setswitchinterval(0.0003)
    device, ports = factory.create(wanted)
    check_sampling(device.tap, options)
    sync = Synchronizer(device, dict(options.capacities), compress=options.compress)
    with ExitStack() as stack:
        watcher = stack.enter_context(closing(Watcher(options.event_buffer_kib << 10)))
        stack.enter_context(closing(ports)).check()
        await device.check_reachable()
        ports.open()
        wanted.keep()
        watcher.dump_early()
        guard = None
        if options.stale_after:
            guard = stack.enter_context(closing(GuardClient(options, has_lease=device.has_lease)))
        else:
            resident.dismiss(resident.GUARD)
        config = replace(
            config_for(device),
            hash_seed=_hash_seed(wanted),
            watches_ports=options.watch_ports,
            bypass_netfilter=options.bypass_netfilter,
            no_offload=frozenset(options.no_offload),
        )
        mirror = Mirror(watcher, sync, ports, config, guard)
        audit = Audit(watcher, mirror.writer, mirror.stats, options.audit_every)
        settings = LiveSettings(wanted, reread, mirror, ports, audit)
        monitor = TrafficMonitor(mirror.writer, mirror.totals, options)
        try:
            # The API is slow to import, and connecting is mostly a wait for the kernel or a switch.
            api = asyncio.get_running_loop().run_in_executor(None, import_module, _API_SERVER)
            await mirror.writer.connection.open()
            await api
            controller = MirrorService(mirror, watcher, ports, settings, monitor)
            await _until_stopped(mirror, audit, controller, listeners, fpm)
        finally:
            await device.close()
    until = "the guard closes it" if options.stale_after else "`fibmirror detach`"
    log.info("stopped; the data plane keeps forwarding until %s", until)


async def _until_stopped(
    mirror: Mirror,
    audit: Audit,
    controller: MirrorService,
    listeners: list[listening.Listener],
    fpm: socket.socket | None,
) -> None:
    from fibmirror.api import server
    from fibmirror.api.fpm import FpmServer

    loop = asyncio.get_running_loop()
    servers = server.servers(controller, listeners)
    answering = [FpmServer(fpm, controller)] if fpm else []
    controller.warning_sources += [each.warnings for each in answering]
    mirroring = loop.create_task(
        mirror.run(
            audit.run,
            controller.settings.run,
            controller.punts.run,
            *controller.monitor.jobs(),
            BusyRoutes(mirror.writer, controller.monitor).run,
            *(each.run for each in answering),
            partial(_notify_ready, mirror.writer.filled),
        )
    )
    serving = [loop.create_task(each.answer()) for each in servers]
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, mirroring.cancel)
    loop.add_signal_handler(signal.SIGHUP, controller.settings.on_signal)
    await asyncio.wait((mirroring, *serving), return_when=asyncio.FIRST_COMPLETED)
    systemd.notify("STOPPING=1")
    mirroring.cancel()
    for each in servers:
        each.stop()
    await asyncio.wait((mirroring, *serving))
    await asyncio.gather(*serving)
    if not mirroring.cancelled():
        mirroring.result()


async def _notify_ready(filled: asyncio.Event) -> None:
    await filled.wait()
    systemd.notify("READY=1")
