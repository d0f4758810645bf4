"""The mark `guest`. A shell that sets the guest's variable stands in for the boot."""

import pytest

from guest import image

pytestmark = pytest.mark.skipif(bool(image.obstacle()), reason=str(image.obstacle()))

CONFTEST = """
from guest import features, relay
pytest_plugins = ["guest.plugin"]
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


def test_no_guest_skips_them_by_name_and_boots_nothing(project):
    project.runpytest_subprocess("--no-guest").assert_outcomes(passed=1, skipped=5)
    assert not (project.path / "boots").exists()


def test_a_long_test_is_left_out_by_name_only_where_it_needs_the_guest(project):
    project.makepyfile("""
        import pytest
        pytestmark = pytest.mark.long
        @pytest.mark.guest
        def test_emulated(): pass
        @pytest.mark.guest("vlan")
        def test_native(): pass
    """)
    result = project.runpytest_subprocess()
    result.assert_outcomes(passed=1, deselected=1)
    result.stdout.fnmatch_lines(["*LONG=1*", "*::test_emulated"])
    project.runpytest_subprocess("--long").assert_outcomes(passed=2)


def test_an_unknown_feature_is_named(project):
    project.makepyfile("import pytest\n@pytest.mark.guest('vfr')\ndef test_it(): pass")
    assert "no feature vfr" in project.runpytest_subprocess().stderr.str()
