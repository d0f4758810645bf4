"""Checks the kernel's version and features."""

import os
import re
from collections.abc import Iterator

from fibmirror.doctor.finding import ERROR, NOTE, OK, Finding
from fibmirror.provision import features
from fibmirror.provision.session import SRV6, VLAN, VRF

OLDEST = 5, 15
_ELSEWHERE = "boot a distribution's usual kernel, with its extra modules, if you need"
_USES = {
    features.NEXTHOPS: "FRR's groups",
    features.RULES: "ip rule",
    features.VETH: "a P4 target",
    VLAN: "tenants",
    VRF: "tenants",
    SRV6: "policies, SIDs or tenants",
}


def check() -> Iterator[Finding]:
    release = os.uname().release
    if tuple(map(int, re.findall("[0-9]+", release)[:2])) < OLDEST:
        yield Finding(ERROR, f"Linux {release} is too old", "use {}.{} or later".format(*OLDEST))
    else:
        yield Finding(OK, f"Linux {release}")
    if not (tried := features.features()):
        yield Finding(NOTE, "the kernel's features were not tried", "run as root")
    for feature, refused in tried.items():
        if refused:
            yield Finding(NOTE, f"the kernel has no {feature}", f"{_ELSEWHERE} {_USES[feature]}")
        else:
            yield Finding(OK, f"the kernel has {feature}")
