"""Sets how much each part measures: in full, in the quick form, or as the command line says."""

from dataclasses import dataclass

from bench import generated


@dataclass(frozen=True)
class BenchPlan:
    runs: int = 5
    routes: int = generated.FULL_SIZE
    destinations: int = 1_000_000
    packets: int = 2_000_000
    tenants: int = 1000
    blocked: int = 100_000
    flows: int = 10_000
    frame_sizes: tuple[int, ...] = (64, 128, 256, 512, 1024, 1518)
    table_sizes: tuple[int, ...] = (1000, 10_000, 100_000, 500_000, 2_000_000)
    shape_routes: int = 500_000
    insertions: int = 30_000
    neighbours: int = 50_000
    seed: int = 0

    @property
    def sweep_packets(self) -> int:
        return max(self.packets // 20, 2000)

    @property
    def sweep_destinations(self) -> int:
        return max(self.destinations // 4, 1000)

    @property
    def emulated_packets(self) -> int:
        return max(self.packets // 50, 1000)

    @property
    def idle_seconds(self) -> float:
        return max(self.neighbours / 5000, 1)

    @property
    def bmv2_packets(self) -> int:
        return max(self.packets // 400, 200)


QUICK = BenchPlan(
    runs=3,
    routes=100_000,
    destinations=200_000,
    packets=200_000,
    blocked=5000,
    flows=1000,
    frame_sizes=(64, 512, 1518),
    table_sizes=(1000, 10_000, 100_000),
    shape_routes=20_000,
    insertions=5000,
    neighbours=5000,
)
