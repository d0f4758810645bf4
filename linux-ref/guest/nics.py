"""Joins QEMU's emulated NICs in pairs inside one guest.

Pair N is the links nicNa and nicNb, with a hub of their own between them and nothing else on it.
Unlike a veth, one end keeps its carrier when the other goes down.
"""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fibmirror.mininet.namespace import Namespace
from guest.image import NoGuest

ENDS = ("a", "b")
# QEMU's device and Linux's module.
MODELS = {"virtio-net": ("virtio-net-pci", "virtio_net"), "e1000e": ("e1000e", "e1000e")}
MOST_PAIRS = 16

# A pair shares a PCI slot. QEMU gives its other devices the lowest ones.
_LAST_SLOT = 31
_DEVICES = Path("/sys/bus/pci/devices")
_PCI_DRIVERS = {"virtio-pci": "virtio-net", "e1000e": "e1000e"}
_borrowed: set[int] = set()


def qemu_flags(models: Sequence[str]) -> list[str]:
    flags = []
    for pair, model in enumerate(models):
        for function, end in enumerate(ENDS):
            name = f"nic{pair}{end}"
            place = f"addr={_LAST_SLOT - pair:x}.{function},multifunction=on"
            mac = f"52:54:00:00:{pair:02x}:0{end}"
            flags += ["-netdev", f"hubport,id={name},hubid={pair}"]
            flags += ["-device", f"{MODELS[model][0]},netdev={name},mac={mac},{place},romfile="]
    return flags


def boot_lines(models: Sequence[str]) -> list[str]:
    """Shell commands that load the drivers and name the links, as the guest has no udev."""
    lines = [f"modprobe {MODELS[model][1]}" for model in dict.fromkeys(models)]
    if models:
        # Debian's fq_codel would reorder frames, and drop those that wait for a slow emulator.
        lines.append("echo pfifo > /proc/sys/net/core/default_qdisc")
    for pair in range(len(models)):
        for end in ENDS:
            found = f"$(find {_device(pair, end)}/ -path '*/net/*' -prune -printf %f)"
            lines.append(f"ip link set {found} name nic{pair}{end}")
    return lines


@contextmanager
def borrowed(model: str, places: Sequence[tuple[Namespace, str]]) -> Iterator[None]:
    """In the guest, puts the ends of a free pair into two namespaces, under the given names."""
    pair = next((n for n in range(MOST_PAIRS) if n not in _borrowed and _model(n) == model), None)
    if pair is None:
        raise NoGuest(f"no pair of {model} NICs is free; boot a guest with more of --nics {model}")
    _borrowed.add(pair)
    try:
        for end, (namespace, name) in zip(ENDS, places, strict=True):
            move = ["ip", "link", "set", renew(pair, end), "netns", str(namespace.path)]
            subprocess.run([*move, "name", name], check=True)
        yield
    finally:
        _borrowed.remove(pair)


def _model(pair: int) -> str | None:
    """Only a pair has a second function in its slot."""
    return _PCI_DRIVERS.get((_device(pair, ENDS[1]) / "driver").resolve().name)


def renew(pair: int, end: str) -> str:
    """In the guest, makes a NIC's link anew, wherever it was, and gives the new link's name.

    Binding the driver again leaves nothing of an earlier test: no program, feature or frame.
    """
    device = _device(pair, end)
    driver = (device / "driver").resolve()
    for verb in ("unbind", "bind"):
        (driver / verb).write_text(device.name)
    (link,) = (*device.glob("net/*"), *device.glob("virtio*/net/*"))
    return link.name


def _device(pair: int, end: str) -> Path:
    return _DEVICES / f"0000:00:{_LAST_SLOT - pair:02x}.{ENDS.index(end)}"
