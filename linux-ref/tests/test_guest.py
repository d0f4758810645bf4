"""Tests the runner of the guest kernel."""

import pytest

from guest import image, machine

DEBIAN = """linux-image-6.12-amd64
  Depends: linux-image-6.12.9+deb12-amd64
"""
UBUNTU = """linux-image-generic
  Depends: linux-image-6.8.0-50-generic
  Depends: linux-modules-extra-6.8.0-50-generic
  Depends: linux-firmware
  Depends: intel-microcode
  Recommends: thermald
"""


def test_the_kernel_and_its_modules_are_picked_out_and_firmware_is_not():
    assert image.kernel_packages(DEBIAN) == ["linux-image-6.12.9+deb12-amd64"]
    assert image.kernel_packages(UBUNTU) == [
        "linux-image-6.8.0-50-generic",
        "linux-modules-6.8.0-50-generic",
        "linux-modules-extra-6.8.0-50-generic",
    ]


def test_a_kernel_series_is_read_from_its_packages():
    assert image.series_of(image.kernel_packages(DEBIAN)) == "6.12"
    assert image.series_of(["linux-image-6.1.0-30-amd64"]) == "6.1"


@pytest.mark.parametrize(("flag", "tried"), [("vmx", True), ("svm", True), ("svm_lock", False)])
def test_kvm_is_tried_only_on_a_cpu_that_virtualises(flag, tried):
    assert machine.can_virtualise(f"processor\t: 0\nflags\t\t: fpu {flag} hypervisor\n") is tried


@pytest.mark.long(boots=True)
def test_a_command_runs_with_no_network_and_changes_only_the_shared_folder(tmp_path, monkeypatch):
    shared = tmp_path / "with space, and comma"
    shared.mkdir()
    (tmp_path / "note").write_text("from the host\n")
    monkeypatch.chdir(tmp_path)
    script = """
        cat note; ls /sys/class/net
        ip link add red type vrf table 1 && echo has VRFs > /dev/stderr
        echo lost > note; echo kept > "$0/result"; exit 3
    """
    with (tmp_path / "log").open("wb") as log:
        status = machine.run(["sh", "-c", script, shared], shared=[shared], output=log)
    assert (status, (tmp_path / "log").read_text()) == (3, "from the host\nlo\nhas VRFs\n")
    assert (tmp_path / "note").read_text() == "from the host\n"
    assert (shared / "result").read_text() == "kept\n"
