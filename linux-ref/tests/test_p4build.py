import shutil

import pytest

from fibmirror.errors import FibmirrorError
from fibmirror.targets.p4runtime import program
from p4build import bmv2, reasons, sources, tofino

HAS_P4C = shutil.which("p4c") is not None
needs_p4c = pytest.mark.skipif(not HAS_P4C, reason="p4c is not on PATH")
needs_tofino = pytest.mark.skipif(
    not (HAS_P4C and tofino.available("p4c")), reason="no p4c with the Tofino back end is on PATH"
)


def test_the_generated_reasons_are_current():
    for path, text in reasons.files().items():
        assert path.read_text() == text, "run `make p4`"


def test_the_shipped_pipeline_was_compiled_from_this_source():
    shipped = (program.BMV2 / program.SOURCE_HASH).read_text().strip()
    assert shipped == sources.digest("bmv2"), "run `make p4`"


def test_the_tofino_report_is_for_this_source():
    assert sources.digest("tofino") in tofino.REPORT.read_text(), "run `make tofino`"


@needs_p4c
def test_p4c_gives_the_tables_and_actions_that_are_shipped(tmp_path):
    bmv2.build("p4c", tmp_path / "work", tmp_path)
    built, shipped = program.Program.load(tmp_path).p4info, program.Program.load().p4info
    assert (built.tables, built.actions) == (shipped.tables, shipped.actions)


@needs_tofino
def test_the_same_stages_fit_tofino(tmp_path):
    report = tofino.build("p4c", tmp_path)
    (stages,) = (line.split("|")[2:4] for line in report.splitlines() if "| Stages" in line)
    assert int(stages[0]) <= int(stages[1]) == 12
    assert (tmp_path / "pipe/tofino.bin").stat().st_size > 0


def test_a_missing_compiler_is_named(tmp_path):
    with pytest.raises(FibmirrorError, match="no-such-p4c is not on PATH"):
        tofino.build("no-such-p4c", tmp_path)
