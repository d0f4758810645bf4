"""Renders the metrics in Prometheus's text format."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fibmirror.mirror.snapshot import Snapshot
from fibmirror.mirror.transit import PuntStatus
from fibmirror.pipeline.reasons import POLICERS, Reason
from fibmirror.report import objects, shapes, status
from fibmirror.report.traffic import metrics as traffic_metrics
from fibmirror.traffic.sampling import SamplingStatus
from fibmirror.traffic.tally import Traffic

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Rows = Iterable[Sequence[Any]]  # each holds its labels, and then its value


def _metric(name: str, meaning: str, labels: str, rows: Rows) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"fibmirror_{name}", meaning, labels=labels.split())
    for *names, value in rows:
        if value is not None:
            family.add_metric(list(map(str, names)), value)
    return family


def _single(name: str, meaning: str, value: float) -> Metric:
    return _metric(name, meaning, "", [[value]])


@dataclass(eq=False)
class _Collector:
    status: shapes.Status
    traffic: Sequence[tuple[str, str, str, Rows]]
    punts: PuntStatus

    def collect(self) -> Iterator[Metric]:
        yield from self._sync()
        yield from self._contents()
        yield from self._punts()
        if packets := self.status["packets"]:
            yield from self._packets(packets)
        yield from (_metric(*each) for each in self.traffic)

    def _sync(self) -> Iterator[Metric]:
        now, faults = self.status, self.status["faults"]
        yield _metric("info", "The target.", "target", [(now["target"], 1)])
        yield _single("in_sync", "Whether the device holds all that Linux does.", now["in_sync"])
        yield _single("sync_lag_seconds", "How long the device has been behind.", now["sync_lag"])
        yield _single("warnings", "Those that `fibmirror status` shows.", len(now["warnings"]))
        meaning = "Filters that --bypass-netfilter lets offloaded packets skip."
        yield _single("bypassed_filters", meaning, len(now["bypassed"]))
        yield _single("device_writes_total", "Entries written to the device.", now["writes"])
        yield _single("resyncs_total", "Dumps of the kernel.", now["resyncs"])
        yield _single("overruns_total", "Times that netlink events were lost.", faults.overruns)
        yield _single("reconnects_total", "Reconnections to the device.", faults.reconnects)
        yield _single("audits_total", "Searches for drift.", faults.audits)
        yield _single("failovers_total", "Failures moved ahead of routes.", faults.failovers)
        errors = faults.internal_errors
        yield _single("internal_errors_total", "Faults of the controller's own.", errors)
        if guard := now["guard"]:
            yield _single("guard_closed", "Whether the guard has traffic punted.", guard["closed"])
            yield _single("guard_closures_total", "Times that it began to.", guard["closures"])
        drift = ("device", faults.device_drift_repaired), ("kernel", faults.kernel_drift_repaired)
        yield _metric("drift_repaired_total", "Entries that an audit put right.", "side", drift)

    def _contents(self) -> Iterator[Metric]:
        routes, tables, ports = self.status["routes"], self.status["tables"], self.status["ports"]
        states = (
            ("offloaded", routes["offloaded"]),
            ("punted", routes["punted"]),
            ("local", routes["local"]),
        )
        yield _metric("routes", "The kernel's routes.", "state", states)
        reasons = routes["punted_by_reason"].items()
        yield _metric("punted_routes", "Routes that are left to Linux.", "reason", reasons)
        for name, key, meaning in (
            ("table_entries", "used", "Entries in the device."),
            ("table_capacity", "capacity", "Absent for a table with no limit of its own."),
            ("table_left_out", "left_out", "Entries that did not fit."),
            ("table_uncompressed", "uncompressed", "The entries needed without --compress."),
        ):
            yield _metric(name, meaning, "table", ((t, use.get(key)) for t, use in tables.items()))
        memory = self.status["memory"].items()
        yield _metric("device_memory_bytes", "The memory of XDP's tables.", "kind", memory)
        live = ((port["name"], port["up"]) for port in ports)
        yield _metric("port_up", "Whether it is up and has carrier.", "port", live)
        modes = ((port["name"], port["mode"] or "none", 1) for port in ports if "mode" in port)
        yield _metric("port_xdp_mode", "native, generic or none.", "port mode", modes)
        lost = ((port["name"], *each) for port in ports for each in port.get("lost", {}).items())
        meaning = "Frames that XDP redirected, and the way out did not send."
        yield _metric("lost_frames_total", meaning, "port cause", lost)

    def _punts(self) -> Iterator[Metric]:
        alerts = [(x.port, x.reason.label, x.share) for x in self.punts.alerts]
        alerts += [("", x["reason"], x["share"]) for x in self.status["alerts"] if not x["port"]]
        meaning = "The share of a port's transit packets that is punted, while that is an alert."
        yield _metric("punt_alert", meaning, "port reason", alerts)
        totals = self.punts.totals
        by_port = ((port, reason.label, n) for (port, reason), n in totals.punted.items())
        meaning = "Transit packets that were punted or policed, by where they came in."
        yield _metric("transit_punts_total", meaning, "port reason", by_port)
        policed = ((reason.label, totals.policed[reason]) for reason in POLICERS)
        yield _metric("policed_packets_total", "Punts that a policer dropped.", "reason", policed)

    def _packets(self, packets: shapes.Counters) -> Iterator[Metric]:
        yield _single("forwarded_packets_total", "By the data plane.", packets["forwarded"])
        for verdict, found in (("punted", packets["punted"]), ("dropped", packets["dropped"])):
            drops = verdict == "dropped"
            labels = (reason.label for reason in Reason if reason and reason.drops == drops)
            counts = ((label, found.get(label, 0)) for label in labels)
            yield _metric(f"{verdict}_packets_total", "By the data plane.", "reason", counts)


async def render(
    snapshot: Snapshot,
    counts: Mapping[Reason, int] | None,
    traffic: Traffic | None,
    sampling: SamplingStatus,
) -> bytes:
    collector = _Collector(status.status(snapshot, counts), [], snapshot.punts)
    links = await objects.paced(objects.routed_links(snapshot))
    collector.traffic = list(traffic_metrics(snapshot, traffic, links, sampling))
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    return await asyncio.to_thread(generate_latest, registry)
