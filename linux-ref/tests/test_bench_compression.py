"""Tests the benchmark of --compress, on tables small enough to count by hand."""

import subprocess
import sys

import pytest

from bench import compression, goals, results
from bench.table import PrefixTable, TableFamily, parse_prefix
from bench.testbed import WrongAnswer
from fibmirror.errors import FibmirrorError


def table_of(routes):
    parsed = {parse_prefix(text)[1]: hop for text, hop in routes.items()}
    return compression.CompressedTable(TableFamily.IPV4, parsed)


@pytest.mark.parametrize(
    ("text", "hop", "writes", "changes_forwarding"),
    [
        ("10.0.0.0/24", 1, 0, False),  # announced again
        ("10.0.0.0/25", 1, 0, False),  # as the route around it
        ("10.0.0.0/23", 2, 0, False),  # all its addresses have longer routes
        ("10.0.0.0/25", 2, 1, True),
        ("10.0.0.0/22", 2, 1, True),
        ("10.0.1.0/24", None, 2, True),
    ],
)
def test_writes_and_changes_of_forwarding_are_counted(text, hop, writes, changes_forwarding):
    table = table_of({"10.0.0.0/24": 1, "10.0.1.0/24": 1})
    assert table.update(parse_prefix(text)[1], hop) == (writes, changes_forwarding)
    table.require_equal_forwarding()


def test_a_missing_entry_is_noticed():
    table = table_of({"10.0.0.0/8": 1, "10.0.1.0/24": 2})
    table.entries.popitem()
    with pytest.raises(WrongAnswer, match=r"gives 10\.0\.1\.0 another hop"):
        table.require_equal_forwarding()


def test_a_table_without_nexthops_cannot_lend_them():
    bare = PrefixTable("bare.txt", {TableFamily.IPV4: [parse_prefix("10.0.0.0/8")[1]]})
    with pytest.raises(FibmirrorError, match=r"a nexthop after each prefix of bare\.txt"):
        compression.check(compression.CompressionInputs(bare))


@pytest.mark.long
def test_every_goal_of_compression_is_measured(tmp_path):
    (lender := tmp_path / "lender.txt").write_text("0.0.0.0/1 via a\n128.0.0.0/1 via a\n")
    flags = ["--routes=2000", "--runs=1", f"--nexthops-from={lender}", f"--json={tmp_path}/x.json"]
    command = [sys.executable, "-m", "bench", "--only=compression", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    judged = {x.goal: x.values for x in goals.standings(results.load(tmp_path / "x.json").rows)}
    assert tuple(goal for goal, values in judged.items() if values) == goals.COMPRESSION
    assert judged[goals.COMPRESSION[0]] == [50]
