"""Builds the package rl_scripts from the five bundles, so no top-level `common` is installed."""

import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel

SCRIPTS = ["a2c_atari", "a3c_continuous", "a3c_discrete", "ddqn_atari", "rdpg"]
# The tools read these as they do in a checkout, so the package keeps a copy in a folder of its own.
FOR_THE_TOOLS = [f"{name}.py" for name in SCRIPTS] + [f"docs/{name}.md" for name in SCRIPTS]
FOR_THE_TOOLS += [
    "common/*.py",
    "tools/**/*.py",
    "LICENSE",
    "requirements.txt",
    "tests/checks/traps.py",
    "tests/exercises/*.py",
]


class BuildBundles(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "rl_scripts")
        package.mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").write_text('"""Five RL algorithms, one module each."""\n')
        for name in SCRIPTS:
            bundle = [sys.executable, "tools/bundle.py", f"{name}.py", "--force"]
            subprocess.run([*bundle, "--out", package / f"{name}.py"], check=True)
        shutil.copy("tools/installed/commands.py", package)
        shutil.rmtree(package / "source", ignore_errors=True)
        for file in (file for pattern in FOR_THE_TOOLS for file in Path().glob(pattern)):
            (package / "source" / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, package / "source" / file)


class RefuseEditable(editable_wheel):
    def run(self) -> None:
        sys.exit("rl-scripts has no editable install: run the scripts in the checkout, or drop -e")


setup(cmdclass={"build_py": BuildBundles, "editable_wheel": RefuseEditable})
