"""Runs CMake for the native part. Everything else is declared in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def run(self) -> None:
        target = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        configure = [
            "--fresh",  # the cache would remember an earlier isolated build's paths
            "-GNinja",
            f"-S{Path(__file__).resolve().parent}",
            f"-B{self.build_temp}",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        install = ["--install", self.build_temp, "--prefix", str(target), "--strip"]
        for arguments in (configure, ["--build", self.build_temp], install):
            subprocess.run(["cmake", *arguments], check=True)


setup(ext_modules=[Extension("mmkernels._native._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
