"""What the translation needs to know besides the kernel's state."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    max_group_weight: int = 256  # the largest sum of weights that the target takes
    checks_reverse_path: bool = False
    hash_seed: int = 0  # differs between routers, or each would split only what the last one did
    bypass_netfilter: bool = False
    no_offload: frozenset[str] = frozenset()
