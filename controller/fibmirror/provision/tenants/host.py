"""Sets the sysctls and the tunnel source that all tenants rely on."""

import errno
from collections.abc import Callable, Iterable
from functools import partial

from fibmirror.kernel.values import Family, Link
from fibmirror.netlink import framing, rules, sysctls, tunnels
from fibmirror.provision import features
from fibmirror.provision.fields import packed
from fibmirror.provision.session import SRV6, VLAN, VRF, Session, WriteRefused

_STRICT_MODE = "vrf/strict_mode"
_RP_FILTER = "ipv4/conf/{}/rp_filter"


class HostSettings:
    def __init__(self, session: Session, dry_run: bool) -> None:
        self._session = session
        self._dry_run = dry_run

    def set_tunnel_source(self, wanted: str | None) -> None:
        found = tunnels.settings()
        if found is None:
            raise WriteRefused(
                f"this kernel has no {SRV6}, or this is not its first user namespace"
            )
        if not (wanted or found.source) or wanted == "::":
            raise WriteRefused("tunnels have no source address yet; give tunnel_source")
        if wanted and packed(wanted) != found.source:
            old, what = found.source or bytes(16), f"set the tunnel source to {wanted}"
            self._change(what, _set_tunnel_source, old, packed(wanted))

    def check_features(self) -> None:
        """For a dry run, which sends the kernel nothing that it could refuse."""
        found = features.features()
        if lacking := [each for each in (VRF, VLAN, SRV6) if found.get(each) == errno.EOPNOTSUPP]:
            raise WriteRefused(f"this kernel has no {' and no '.join(lacking)}, which tenants need")

    def check(self, loopback: Link) -> None:
        # Linux keeps IPv6 unreachable routes on lo, and deletes them when it goes down.
        if not loopback.up:
            raise WriteRefused("tenants are closed only while lo is up; run `ip link set lo up`")
        if not sysctls.read("ipv6/conf/all/forwarding"):
            raise WriteRefused(
                "a gateway forwards IPv6; run `sysctl net.ipv6.conf.all.forwarding=1`"
            )

    def prepare_vrfs(self) -> None:
        """The kernel has this sysctl and these rules only once it has had a VRF."""
        self._sysctl(_STRICT_MODE, 1)
        for family in () if self._dry_run else Family:
            if not any(rule.l3mdev for rule in rules.dump(self._session.channel, family) or ()):
                raise WriteRefused(
                    f"the {family.label} rule for VRFs is gone, so tenants would be routed by "
                    f"main; run `ip -{family.label[-1]} rule add l3mdev pref 1000`"
                )

    def free_rp_filter(self, other_links: Iterable[str]) -> None:
        """A link gets the higher of its own value and that of `all`, so the others keep theirs."""
        if shared := sysctls.read(_RP_FILTER.format("all")):
            for link in (*other_links, "default"):
                if sysctls.read(_RP_FILTER.format(link)) < shared:
                    self._sysctl(_RP_FILTER.format(link), shared)
            self._sysctl(_RP_FILTER.format("all"), 0)

    def _sysctl(self, name: str, value: int) -> None:
        if (old := sysctls.read(name)) != value:
            self._change(f"set {name} to {value}", partial(sysctls.write, name), old, value)

    def _change(self, what: str, setter: Callable[..., None], old: object, new: object) -> None:
        self._session.changes.append(what)
        if self._dry_run:
            return
        try:
            setter(new)
        except OSError as error:
            raise WriteRefused(f"the kernel refused to {what}: {error.strerror}") from None
        self._session.undo.append(partial(setter, old))


def _set_tunnel_source(address: bytes) -> None:
    head = framing.GENERIC_HEADER.pack(tunnels.SET_SOURCE, 1)
    with framing.Netlink(framing.NETLINK_GENERIC) as generic:
        generic.request(tunnels.generic_family() or 0, head + framing.pack(tunnels.SOURCE, address))
