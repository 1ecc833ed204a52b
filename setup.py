"""Compiles the extension ahead of time only against the torch that will run it.

That torch is importable here only under `pip install --no-build-isolation`. Any other install ships
the sources alone, and gradbuf compiles them at first use.
"""

import importlib.util
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildForInstalledTorch(build_ext):
    def run(self) -> None:
        if self.editable_mode:
            return
        build = runpy.run_path(str(Path(__file__).resolve().parent / "gradbuf" / "_build.py"))
        folder = Path(self.build_lib, "gradbuf", build["PREBUILT_FOLDER"], build["build_key"]())
        build["extension"]().compile_into(folder.resolve())

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


if importlib.util.find_spec("torch") is None:
    setup()
else:
    setup(
        ext_modules=[Extension("gradbuf._prebuilt", sources=[])],
        cmdclass={"build_ext": BuildForInstalledTorch},
    )
