"""Builds the extension through CMake and Ninja. All other metadata is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        library = Path(self.get_ext_fullpath(extension.name)).resolve()
        options = [
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={library.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(["cmake", "-S", ROOT, "-B", self.build_temp, *options], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    packages=find_packages(include=["conmt_fast*"]) + find_packages("kernels"),
    package_dir={"conmt_fast": "conmt_fast", "conmt_kernels": "kernels/conmt_kernels"},
    ext_modules=[Extension("conmt_kernels._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
