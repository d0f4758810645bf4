"""Finding what could filter transit packets: netfilter, IPsec policies and tc."""

from collections.abc import Mapping

from fibmirror.kernel.values import Family, Link


class Filters:
    def filenos(self) -> tuple[int, ...]:
        return ()

    def changed(self) -> bool:
        return False

    def scan(self, links: Mapping[int, Link]) -> dict[tuple[int, Family], str]:
        return {}

    def close(self) -> None:
        pass
