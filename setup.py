"""Copies the presets and launch templates into the wheel. All metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithResources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            for folder in ("configs", "launch"):
                self.copy_tree(folder, str(Path(self.build_lib, "prime_megatron", folder)))


setup(cmdclass={"build_py": BuildWithResources})
