"""Keeps programs that were written against an earlier release working. Nothing else needs it.

The tables say where each name has gone. tools/bundle.py reads them too, so they are plain data.
"""

import importlib
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

MOVED_MODULES = {
    "common.checkpoint": "common.harness.checkpoint",
    "common.cli": "common.harness.cli",
    "common.folder": "common.harness.folder",
    "common.progress": "common.harness.progress",
    "common.run": "common.harness.run",
    "common.signals": "common.harness.signals",
    "common.viewer": "common.harness.viewer",
    "common.workers": "common.harness.workers",
}

# Names that a released module or script defined or imported, by the module that defines them now.
HOMES = {
    "common.compat.atari": "AtariGames",
    "common.compat.envs": "GymEnvs visible_entries",
    "common.compat.ddqn": "halved_learning_rate_at",
    "common.compat.a3c": "make_atari_or_gym_envs",
    "common.errors": "RunError UsageError",
    "common.flags": "count decay_rate fraction non_negative number positive positive_count real",
    "common.machine": "tune_process",
    "common.step": "Envs Episode Report seed_for",
    "common.harness.advice": "MADE_BY_USER make_by_id refuse_actions refuse_id",
    "common.harness.checkpoint": "check_spaces load_checkpoint restore",
    "common.harness.cli": "Parser json_object",
    "common.harness.exits": "NotFiniteError Terminated describe exit_code say",
    "common.harness.inputs": "as_batch_of_one",
    "common.harness.memory": "memory_bytes",
    "common.harness.run": "Run",
    "common.harness.video": "GIF_FRAMES",
    "common.harness.viewer": "Viewer print_scores watch",
    "common.harness.workers": "Parent Workers check_portable",
}

# What each script had and no longer uses, as {old name: the name in HOMES}.
SCRIPT_NAMES = {
    "ddqn_atari": {"AtariGames": "AtariGames", "learning_rate_at": "halved_learning_rate_at"},
    "a2c_atari": {"AtariGames": "AtariGames"},
    "a3c_discrete": {
        "AtariGames": "AtariGames",
        "GymEnvs": "GymEnvs",
        "make_envs": "make_atari_or_gym_envs",
    },
    "a3c_continuous": {"GymEnvs": "GymEnvs"},
    "rdpg": {"GymEnvs": "GymEnvs"},
}
SPLIT_MODULES = {"atari", "envs", "errors", "ids", "machine"}  # some names have left


def finder_of_old_names(module: str, renamed: dict[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`, which Python asks only for names that the module lacks."""

    def find(name: str) -> Any:
        new_name = renamed.get(name, name)
        for home, held in HOMES.items():
            if new_name in held.split():
                return getattr(importlib.import_module(home), new_name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def old_script_names(script: str) -> Callable[[str], Any]:
    return finder_of_old_names(script, SCRIPT_NAMES.get(script, {}))


class OldImports(importlib.machinery.SourceFileLoader):
    """An import hook. A moved module is the new one itself, and a split one finds what has left."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: object = None) -> Any:
        package, _, module = name.partition(".")
        if not hasattr(sys.modules.get("common"), "keep_old_imports"):
            return None  # the user's own common is being imported
        if name in MOVED_MODULES:
            return importlib.machinery.ModuleSpec(name, cls(name, __file__))
        if package == "common" and module in SPLIT_MODULES:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            if spec and spec.origin:
                spec.loader = cls(name, spec.origin)
                return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self.name in MOVED_MODULES:
            module = sys.modules[self.name] = importlib.import_module(MOVED_MODULES[self.name])
        else:
            super().exec_module(module)
        vars(module)["__getattr__"] = finder_of_old_names(self.name, {})


def keep_old_imports() -> None:
    sys.meta_path.insert(0, OldImports)
