"""Builds the XDP program and the C libraries into the package. The rest is in pyproject.toml."""

import shutil
import subprocess

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

_ADVICE = "install make, gcc, clang and libbpf-dev, or install a wheel, which needs none of them"


class BuildNative(build_py):
    def run(self) -> None:
        # In a checkout, `make setup` builds them and keeps them fresh.
        if not self.editable_mode:
            command = ["make", "xdp", "compressor", "PACKAGES="]
            if not shutil.which("make") or subprocess.call(command):
                raise SystemExit(f"cannot build the XDP target and the compressor; {_ADVICE}")
            # What an earlier build left there would go into this wheel.
            shutil.rmtree(self.build_lib, ignore_errors=True)
        super().run()


class WithLibrary(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """The libraries are opened through cffi, so they depend on the machine and not on Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(distclass=WithLibrary, cmdclass={"build_py": BuildNative, "bdist_wheel": WheelForAnyPython})
