"""Defines what the translation needs to know besides the kernel's state."""

from dataclasses import dataclass

from fibmirror.pipeline.features import EVERY_FEATURE, Feature


@dataclass(frozen=True)
class Config:
    max_group_weight: int = 256  # the largest sum of weights that the target takes
    checks_reverse_path: bool = False
    hashes_as_linux: bool = False  # whether it can, where Linux has a seed
    takes_detours: bool = False  # whether it passes over a failed hop by itself
    watches_ports: bool = False  # whether the members of its groups get a `watch_port`
    has_steering: bool = False  # whether a user's P4 may choose any nexthop object
    asks_conntrack: bool = False
    copies_routes: bool = False  # whether it needs a copy of the main table to look a source up
    features: Feature = EVERY_FEATURE
    hash_seed: int = 0  # differs between routers, or each would split only what the last one did
    bypass_netfilter: bool = False
    no_offload: frozenset[str] = frozenset()

    @property
    def mirrors_firewall(self) -> bool:
        return Feature.FIREWALL in self.features and not self.bypass_netfilter
