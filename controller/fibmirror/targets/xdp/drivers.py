"""Lists what is known of common drivers, for `run`, `doctor` and docs/drivers.md.

A fact is read from the source of Linux 6.1 and 6.12, in the function that `read` names, unless
`run` says where it has been seen. What the running kernel reports of a link is believed as well.
"""

from dataclasses import dataclass
from enum import Enum


class Native(Enum):
    """How far a driver gets with native XDP."""

    YES = "yes"
    NO = "no"
    CANNOT_SEND = "no: cannot send a redirect"  # it takes a program, and has no ndo_xdp_xmit


@dataclass(frozen=True)
class Driver:
    name: str  # as `ethtool -i` gives it
    native: Native = Native.YES
    read: str = ""
    needs: str = ""
    run: str = ""
    queue_per_cpu: bool = False  # a CPU with no queue of its own cannot send a native frame
    short_frames: bool = False  # Linux itself sends frames under 60 bytes through it
    keeps_carrier: bool = False  # when its program or its offloads change
    unfinished: bool = False  # it passes on frames whose sender left the checksum to the device
    # Over this MTU it drops frames that do not fit one buffer, and keeps its program all the same.
    one_buffer_mtu: int = 0

    @property
    def row(self) -> str:
        cells = f"`{self.name}`", self.native.value, self.run or "no", self.read, self.needs
        return f"| {' | '.join(cells)} |"


_FEW_QUEUES = "as many queues as CPUs (`ethtool -L`), or packets on the other CPUs are punted"
_FIXED_TAGS = "generic mode, since `rxvlan` is fixed on; tagged frames are punted"
_SMALL_MTU = "an MTU that fits one buffer, for native mode"

DRIVERS = (
    Driver(
        "veth",
        read="`veth_xdp_xmit`",
        needs="`gro on tx off` on its peer, for native mode",
        run="6.1 and 7.3, both modes",
        short_frames=True,
    ),
    Driver(
        "tun",
        read="`tun_xdp_xmit`, `tun_build_skb`",
        needs="a sender that finishes checksums and segments; other packets are punted",
        run="7.3, both modes; 6.1, native",
        short_frames=True,
        unfinished=True,
    ),
    Driver(
        "virtio_net",
        read="`virtnet_xdp_set`, `virtnet_xdp_xmit`",
        needs="a host that lets the guest turn its offloads off, and Linux 6.3, for native mode. "
        "Before that, `--xdp-mode native` is safe only while the MTU stays at or under 3490.",
        run="6.1 and 6.12, both modes",
        short_frames=True,
        keeps_carrier=True,
        # A page, less the headroom, skb_shared_info, and the virtio, Ethernet and VLAN headers
        # (xdp_linearize_page).
        one_buffer_mtu=4096 - 256 - 320 - 12 - 18,
    ),
    Driver(
        "e1000e",
        Native.NO,
        "`e1000_set_features`",
        "one reset, to turn `rxvlan` off",
        "6.1 and 6.12, generic",
    ),
    Driver("e1000", Native.NO, "`e1000_set_features`"),
    Driver("igb", read="`igb_xdp_setup`, `igb_xdp_xmit`", needs=f"one reset; {_SMALL_MTU}"),
    Driver(
        "igc",
        read="`igc_xdp_set_prog`",
        needs="a reset for each new program; an MTU of 1500, for native mode",
    ),
    Driver("ixgbe", read="`ixgbe_xdp_setup`, `ixgbe_xdp_xmit`", needs=f"one reset; {_SMALL_MTU}"),
    Driver("ixgbevf", Native.CANNOT_SEND, "`ixgbevf_netdev_ops`, `ixgbevf_probe`", _FIXED_TAGS),
    Driver(
        "i40e",
        read="`i40e_xdp_setup`, `i40e_xdp_xmit`",
        needs=f"one reset; {_FEW_QUEUES}",
        queue_per_cpu=True,
    ),
    Driver("iavf", Native.NO, "`iavf_netdev_ops`"),
    Driver("ice", read="`ice_xdp_setup_prog`, `ice_xdp_xmit`", needs="one reset"),
    Driver("mlx4_en", Native.CANNOT_SEND, "`mlx4_netdev_ops`"),
    Driver(
        "mlx5_core",
        read="`mlx5e_xdp_set`, `mlx5e_xdp_xmit`",
        needs=f"one reset; {_FEW_QUEUES}",
        queue_per_cpu=True,
    ),
    Driver(
        "bnxt_en",
        read="`bnxt_xdp_set`, `bnxt_xdp_xmit`",
        needs="a reset for each new program; combined channels, for native mode",
    ),
    Driver("nfp", Native.CANNOT_SEND, "`nfp_nfd3_netdev_ops`"),
    Driver("nicvf", Native.CANNOT_SEND, "`nicvf_netdev_ops` (ThunderX)"),
    Driver(
        "ena",
        read="`ena_xdp_set`",
        needs=f"one reset; at most half of its queues in use and {_SMALL_MTU}",
    ),
    Driver("hv_netvsc", read="`netvsc_run_xdp`, `netvsc_probe`", needs=_FIXED_TAGS),
    Driver("mana", read="`mana_probe_port`", needs=_FIXED_TAGS),
    Driver(
        "vif",
        read="`checksum_setup` (Xen)",
        needs="a sender that finishes checksums and segments; other packets are punted",
        unfinished=True,
    ),
)
_BY_NAME = {driver.name: driver for driver in DRIVERS}


def named(name: str) -> Driver:
    """An unknown driver is tried, and the frames that it loses tell the rest."""
    return _BY_NAME.get(name) or Driver(name)
