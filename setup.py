"""Compile ``hrnfast._C`` through CMakeLists.txt. Everything else is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        build = Path(self.build_temp).resolve()
        configure = [
            f"-S{Path(__file__).parent.resolve()}",
            f"-B{build}",
            "-GNinja",
            "--fresh",  # a cache left by an isolated build names tools that are gone
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *os.environ.get("CMAKE_ARGS", "").split(),
        ]
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", "--build", build], check=True)
        subprocess.run(["cmake", "--install", build, "--prefix", module.parent], check=True)


setup(
    # `kernels` is taken on PyPI, so the folder installs inside the package.
    packages=[*find_packages(include=["hrnfast", "hrnfast.*"]), "hrnfast.kernels"],
    package_dir={"hrnfast": "hrnfast", "hrnfast.kernels": "kernels"},
    package_data={"": ["py.typed", "*.html", "*.css"]},
    ext_modules=[Extension("hrnfast._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
