"""Tests saved results: the goals, merging, the docs' tables, and plots of several runs."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from bench import goals, layout, names, report, results
from bench.results import OURS, Machine, Row, Run

MACHINE = Machine("6.1.0", "a CPU", 2, "3.11")
FORWARDING = Row(
    "IPv4 forwarding",
    "Mpps",
    higher_is_better=True,
    samples={OURS: [4.0, 5.0, 6.0], names.KERNEL: [0.5, 0.5, 0.5], names.BY_FIB: [2.0, 2.5, 2.0]},
    key="IPv4 forwarding",
    part="forwarding",
)


def sized(size, cost):
    samples = {OURS: [cost], "other": [100.0]}
    return Row("Lookup", "ns", samples=samples, axis="routes", point=size, part="tables")


def saved(path, *rows, machine=MACHINE, release="1.0"):
    results.save(path, Run(release, machine, {}, list(rows)))
    return str(path)


def words_of(plot):
    return " ".join(ElementTree.parse(plot).getroot().itertext())


def test_each_kind_of_goal_is_judged_in_its_own_direction():
    memory = Row("", "MiB", samples={OURS: [70.0], names.FIB: [280.0]}, key=names.STRUCTURES)
    start = Row("", "s", samples={OURS: [5.0], names.BATCH: [10.0]})
    starts = [replace(start, key=f"{names.COLD_START}, {target}") for target in ("XDP", "BMv2")]
    noise = Row("", "ns", samples={OURS: [-1.0], names.FIB_LOOKUP: [9.0]}, key="IPv4 lookup")
    verdicts = {
        (each.goal.key, each.goal.against): each.verdict
        for each in goals.standings([FORWARDING, memory, noise, *starts])
    }
    assert verdicts["IPv4 forwarding", names.KERNEL] == "met"
    assert verdicts["IPv4 forwarding", names.BY_FIB] == "missed"
    assert verdicts["IPv6 forwarding", names.KERNEL] == "not measured"
    assert verdicts["IPv4 lookup", names.FIB_LOOKUP] == "lost in noise"
    assert verdicts[names.STRUCTURES, names.FIB] == "met"
    assert verdicts[names.STRUCTURES, ""] == "missed"
    assert [verdicts[row.key, names.BATCH] for row in starts] == ["missed", "met"]


def test_goal_with_several_rows_is_judged_by_the_worst():
    rows = [
        Row("Lookup", "ns", samples={OURS: [cost], names.FIB_LOOKUP: [60.0]}, axis="shape")
        for cost in (5.0, 12.0, 6.0)
    ]
    rows = [replace(row, key=names.WORST_SHAPE, point=f"shape {n}") for n, row in enumerate(rows)]
    line = "| Lookup in the worst shape: shape 1 | bpf_fib_lookup | 5.00x | at least 6x | missed |"
    assert line in layout.of_goals(rows).markdown()


def test_parts_merge_into_the_docs_tables_and_the_later_row_wins(tmp_path, capsys):
    first = saved(tmp_path / "a", sized(10**6, 99.0), FORWARDING)
    second = saved(tmp_path / "b", sized(10**6, 50.0), sized(1000, 20.0))
    assert report.main([f"{first},{second}", f"--json={tmp_path}/all", f"--plots={tmp_path}"]) == 0
    text = capsys.readouterr().out
    assert (
        "| IPv4 forwarding | the kernel's stack | 10.0x (8.0-12.0) | at least 6.5x | met |" in text
    )
    assert "| IPv4 forwarding, in Mpps | 5.00 (4.00-6.00) | the kernel's stack | 0.50 (" in text
    assert "|\n| 1,000 | 20.0 | 100 | 5.00x |\n| 1,000,000 | 50.0 | 100 | 2.00x |\n" in text
    assert len(results.load(tmp_path / "all").rows) == 3
    assert "routes" in words_of(tmp_path / "tables.svg")


def test_runs_are_plotted_together_under_their_kernel_and_release(tmp_path):
    rows = FORWARDING, sized(1000, 20.0), replace(sized("packed", 20.0), part="shapes")
    old = saved(tmp_path / "a", *rows)
    new = saved(tmp_path / "b", *rows, machine=replace(MACHINE, kernel="7.3.0"), release="2.0")
    twin = saved(tmp_path / "c", FORWARDING)
    assert report.main(["--compare", f"{old},{new},{twin}"]) == 0
    for part in ("forwarding", "tables", "shapes"):
        words = words_of(tmp_path / f"compare-plots/{part}.svg")
        # Once in the heading, and again in the legend.
        assert words.count("Linux 7.3.0, fibmirror 2.0") > 1
        assert words.count(f"Linux 6.1.0, fibmirror 1.0 ({old})") > 1


def test_parts_from_two_kernels_are_not_merged(tmp_path, capsys):
    other = saved(tmp_path / "b", FORWARDING, machine=replace(MACHINE, kernel="7.3.0"))
    assert report.main([f"{saved(tmp_path / 'a', FORWARDING)},{other}"]) == 1
    assert "use COMPARE" in capsys.readouterr().err


def run_with(**fields):
    rows = [{"title": "t", "unit": "ns", **fields}] if fields else []
    return json.dumps({"release": "1", "machine": vars(MACHINE), "settings": {}, "rows": rows})


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        ("", "Invalid JSON"),
        ("[1]", "should be an object"),
        ("{}", "release: Field required"),
        (run_with(), "it has no rows"),
        (run_with(samples={OURS: ["fast"]}), "rows.0.samples.fibmirror.0"),
        (run_with(samples={OURS: []}), "at least 1 item"),
        (run_with(samples={OURS: [1], "other": [1, 2]}), "do not pair up"),
        (run_with(samples={OURS: [1]}, part="../elsewhere"), "rows.0.part"),
    ],
)
def test_bad_file_gets_one_line(tmp_path, capsys, content, complaint):
    if content is not None:
        (tmp_path / "bad").write_text(content)
    assert report.main(["--compare", f"{saved(tmp_path / 'a', FORWARDING)},{tmp_path}/bad"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{tmp_path}/bad" in line and complaint in line
