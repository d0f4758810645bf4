"""Makes the guest's kernel and initramfs once, under build/, from the distribution's packages.

The kernel package is only unpacked. Installing it would change how this machine boots.
"""

import fcntl
import platform
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
HOME = PROJECT / "build" / "guest"

TOOLS = ("busybox-static", "cpio", "kmod", "qemu-system-x86", "zstd")
# The first of these that apt knows is used: Debian 12, later Debians, Ubuntu.
KERNEL_PACKAGES = (
    "linux-image-6.12-amd64",
    "linux-image-amd64",
    "linux-image-generic-hwe-{release}",
    "linux-image-generic",
)
# Those that can be asked for by name. Debian 12 has both.
SERIES = ("6.1", "6.12")
# What it takes to mount the root. The guest loads the rest on demand.
BOOT_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay")


class NoGuest(Exception):
    """This machine cannot run a guest, or the guest did not run the command to its end."""


@dataclass(frozen=True)
class Image:
    kernel: Path
    initramfs: Path
    modules: Path


def obstacle() -> str | None:
    if platform.machine() != "x86_64" or not shutil.which("apt-get"):
        return "the guest kernel needs Debian or Ubuntu on x86-64"
    return None


def prepare(series: str | None = None) -> Image:
    """The image of one of SERIES, or else of the newest kernel that the distribution has."""
    if reason := obstacle():
        raise NoGuest(reason)
    HOME.mkdir(parents=True, exist_ok=True)
    init = Path(__file__).with_name("init.sh")
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _run(PROJECT / "scripts" / "packages", *TOOLS)
        root = HOME / f"linux-{series or SERIES[-1]}"
        if not root.exists():
            root = HOME / f"linux-{series or series_of(_find_kernel(None))}"
        if not root.exists():
            _unpack_kernel(root, series)
        (modules,) = (root / "lib" / "modules").iterdir()
        initramfs = root / "initramfs"
        if not initramfs.exists() or initramfs.stat().st_mtime < init.stat().st_mtime:
            _pack_initramfs(initramfs, init, root, modules.name)
    return Image(root / "boot" / f"vmlinuz-{modules.name}", initramfs, modules.parent)


def series_of(packages: list[str]) -> str:
    """Such as 6.1 for linux-image-6.1.0-30-amd64."""
    return str(re.findall(r"\d+\.\d+", packages[0])[0])


def kernel_packages(dependencies: str) -> list[str]:
    """Picks the packages that hold the kernel and its modules from `apt-cache depends`."""
    named = re.findall(r"^ +Depends: (linux-(?:image|binary|modules)-\S*\d\S*)", dependencies, re.M)
    # Ubuntu's image depends in turn on the modules that are not "extra".
    extra = [name for name in named if "-modules-extra-" in name]
    return sorted({*named, *(name.replace("-extra-", "-") for name in extra)})


def _find_kernel(series: str | None) -> list[str]:
    release = platform.freedesktop_os_release().get("VERSION_ID", "")
    for name in KERNEL_PACKAGES:
        listing = _run("apt-cache", "depends", name.format(release=release), check=False)
        packages = kernel_packages(listing)
        if packages and series in (None, series_of(packages)):
            deeper = kernel_packages(_run("apt-cache", "depends", *packages))
            return sorted({*packages, *deeper})
    raise NoGuest(f"apt has no Linux {series or 'kernel'} among {', '.join(KERNEL_PACKAGES)}")


def _unpack_kernel(root: Path, series: str | None) -> None:
    # Mirrors drop superseded kernels, so an old package list names files that are gone.
    _run("apt-get", "update", "-qq", check=False)
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        tree = Path(scratch, "tree")
        _run("apt-get", "download", "-qq", *_find_kernel(series), cwd=scratch)
        for package in Path(scratch).glob("*.deb"):
            _run("dpkg-deb", "--extract", package, tree)
        if not (tree / "lib").exists():
            (tree / "lib").symlink_to("usr/lib")
        (modules,) = (tree / "lib" / "modules").iterdir()
        # Nearly all of the package drives hardware that the guest does not have.
        for driver in (modules / "kernel" / "drivers").iterdir():
            if driver.is_dir() and driver.name not in ("net", "virtio", "char", "pps", "ptp"):
                shutil.rmtree(driver)
        for driver in (modules / "kernel" / "drivers" / "net").glob("ethernet/intel/e1000e"):
            driver.rename(driver.parents[2] / driver.name)
        for unused in ("sound", "drivers/net/ethernet", "drivers/net/wireless"):
            shutil.rmtree(modules / "kernel" / unused, ignore_errors=True)
        _run("depmod", "--basedir", tree, modules.name)
        tree.rename(root)


def _pack_initramfs(initramfs: Path, init: Path, root: Path, version: str) -> None:
    where = ("--dirname", root, "--set-version", version)
    plan = _run("modprobe", *where, "--show-depends", "--all", *BOOT_MODULES)
    needed = dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.M))
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        tree = Path(scratch, "tree")
        (tree / "modules").mkdir(parents=True)
        shutil.copy("/bin/busybox", tree)
        shutil.copyfile(init, tree / "init")
        (tree / "init").chmod(0o755)
        for order, module in enumerate(needed):
            # zstd also reads xz, and copies what is not compressed. Busybox may read neither.
            with (tree / "modules" / f"{order:02}.ko").open("wb") as plain:
                subprocess.run(["zstd", "-dcfq", module], stdout=plain, check=True)
        _run("sh", "-c", "find . | cpio --quiet -o -H newc > ../packed", cwd=tree)
        Path(scratch, "packed").replace(initramfs)


def _run(*words: str | Path, cwd: str | Path | None = None, check: bool = True) -> str:
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    if check and done.returncode:
        raise NoGuest(f"{' '.join(map(str, words))} failed: {done.stderr.strip()}")
    return done.stdout
