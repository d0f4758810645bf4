"""Tests the marks and the two workers. A shell that sets the guest's variable is the boot."""

import pytest

from guest import image

pytestmark = pytest.mark.skipif(bool(image.obstacle()), reason=str(image.obstacle()))

TWO_WORKERS = "-n2", "--dist=loadgroup", "--no-loadscope-reorder"
CONFTEST = """
from guest import features, relay
pytest_plugins = ["guest.plugin", "rig.parallel"]
features.present = lambda: frozenset({"vlan"})
relay.LAUNCHER = ("sh", "-c", 'echo >> boots; shift; FIBMIRROR_GUEST=1 exec "$@"', "sh")
"""
TESTS = """
import os, pytest
from guest.machine import inside

@pytest.mark.guest
def test_passes(): assert inside()
@pytest.mark.guest
def test_fails(): print("said inside"); assert 1 == 2
@pytest.mark.guest("srv6")
def test_lacks(): pass
@pytest.mark.guest("vlan")
def test_native(): assert not inside()
@pytest.mark.guest
def test_dies(): os._exit(1)
@pytest.mark.guest
def test_unselected(): open("ran", "w")
"""


@pytest.fixture
def project(pytester):
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(TESTS)
    return pytester


def test_selected_tests_share_one_guest_come_last_and_keep_their_outcomes(project):
    result = project.runpytest_subprocess("-vra", "-k", "not unselected")
    result.assert_outcomes(passed=2, failed=2, skipped=1, deselected=1)
    result.stdout.fnmatch_lines(["*test_native PASSED*", "*test_passes PASSED*"])
    for text in ("assert 1 == 2", "said inside", "kernel lacks srv6", "guest ended before this"):
        assert text in result.stdout.str()
    assert (project.path / "boots").read_text() == "\n"
    assert not (project.path / "ran").exists()


def test_two_workers_share_one_guest_and_keep_its_outcomes(project):
    project.makepyfile(test_other="import pytest\n@pytest.mark.guest\ndef test_it(): pass")
    result = project.runpytest_subprocess(*TWO_WORKERS, "-ra", "-k", "not unselected")
    result.assert_outcomes(passed=3, failed=2, skipped=1)
    for text in ("said inside", "kernel lacks srv6", "guest ended before", "seconds in the guest"):
        assert text in result.stdout.str()
    assert (project.path / "boots").read_text() == "\n"


def test_two_workers_keep_a_module_together_and_start_with_the_longest(project):
    tests = """
        import os, pytest
        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            print(__name__, file=open(os.environ["PYTEST_XDIST_WORKER"], "a"))
    """
    project.makepyfile(**{f"test_{name}": tests for name in "abcd"})
    order = "-o", "longest_first=test_d.py test_c.py"
    project.runpytest_subprocess(*TWO_WORKERS, *order, "-k", "test_it").assert_outcomes(passed=20)
    first, second = ((project.path / name).read_text().split() for name in ("gw0", "gw1"))
    assert {first[0], second[0]} == {"test_c", "test_d"}
    assert set(first).isdisjoint(second)


def test_no_guest_skips_them_by_name_and_boots_nothing(project):
    project.runpytest_subprocess("--no-guest").assert_outcomes(passed=1, skipped=5)
    assert not (project.path / "boots").exists()


def test_a_long_test_is_left_out_by_name_unless_it_is_spared_the_guest(project):
    project.makepyfile("""
        import pytest
        def test_short(): pass
        @pytest.mark.long
        def test_slow(): pass
        @pytest.mark.long
        @pytest.mark.guest
        def test_emulated(): pass
        @pytest.mark.long
        @pytest.mark.guest("vlan")
        def test_native(): pass
    """)
    result = project.runpytest_subprocess()
    result.assert_outcomes(passed=2, deselected=2)
    result.stdout.fnmatch_lines(["*LONG=1*", "*::test_slow", "*::test_emulated"])
    project.runpytest_subprocess("--long").assert_outcomes(passed=4)
    project.runpytest_subprocess("-m", "long").assert_outcomes(passed=3, deselected=1)


def test_a_test_can_be_long_for_some_of_its_parameters(project):
    project.makepyfile("""
        import pytest
        @pytest.fixture(params=["xdp", "bmv2"])
        def target(request): pass
        @pytest.mark.long("bmv2")
        def test_it(target): pass
    """)
    for flags, target in (((), "xdp"), (("-m", "long"), "bmv2")):
        result = project.runpytest_subprocess("-v", *flags)
        result.assert_outcomes(passed=1, deselected=1)
        assert f"test_it[{target}] PASSED" in result.stdout.str()


def test_an_unknown_feature_is_named(project):
    project.makepyfile("import pytest\n@pytest.mark.guest('vfr')\ndef test_it(): pass")
    assert "no feature vfr" in project.runpytest_subprocess().stderr.str()
