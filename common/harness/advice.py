"""Making an environment by its id, and what to suggest when that will not do."""

import contextlib
import difflib
import importlib
import importlib.machinery
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import gymnasium as gym

from common.envs import DiscreteBatch
from common.errors import UsageError
from common.harness.exits import describe
from common.ids import TWO_PLAYER_ROMS, atari_game, atari_roms, make_ram_game, shows_ram

MADE_BY_USER = "<make_env>"  # stands for the id when train() is handed an environment
PORT_TO_GYMNASIUM = "Port it: https://gymnasium.farama.org/introduction/migration_guide"
COMMON_CLASH = "rl-scripts has a `common` too: rename yours, or run a file from tools/bundle.py"
USERS_COMMON: dict[str, ModuleType] = {}  # the user's own modules of that name, while ours are in


def nearest_id(env_id: str) -> str | None:
    """A valid id that is near enough to be what was meant."""
    module, colon, name = env_id.rpartition(":")
    namespace, _, name = name.rpartition("/")
    known = {}
    if not module and namespace.upper() in ("", "ALE"):
        version = found[0] if (found := re.search(r"-v[045]$", name)) else ""
        known = {game.lower(): game + version for game in atari_roms()}
    for other, spec in gym.registry.items():  # a later version replaces an earlier one
        built_in = str(spec.entry_point).startswith("gymnasium.")
        eligible = (spec.namespace or "") == namespace and not (module and built_in)
        if eligible and "ale_py" not in str(spec.entry_point):
            known[spec.name.lower()] = module + colon + other
    stem = re.sub(r"-ram|noframeskip|deterministic|-v\d+$", "", name.lower())
    near = difflib.get_close_matches(stem, known, n=1, cutoff=0.6 if module else 0.8)
    return known[near[0]] if near else None


def refuse_id(env_id: str) -> UsageError:
    """The error for an id that Gymnasium does not know."""
    name = env_id.rpartition(":")[2]
    if atari_game(env_id):
        return UsageError(
            f"{env_id} is an Atari game: use ddqn_atari.py, a2c_atari.py or a3c_discrete.py"
        )
    if re.sub(r"^ale/|noframeskip|-v\d$|_", "", name.lower()) in (
        rom.replace("_", "") for rom in TWO_PLAYER_ROMS
    ):
        return UsageError(f"{env_id!r} needs two players. Choose another game, such as Pong")
    old_registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    old_ids = getattr(old_registry, "env_specs", old_registry)  # it was a class until gym 0.24
    if ":" in env_id and any(name in (old, old.rpartition("-v")[0]) for old in old_ids):
        return UsageError(
            f"{name} is registered with the old gym package, not gymnasium. {PORT_TO_GYMNASIUM}"
        )
    near = f" The nearest valid id is {found}." if (found := nearest_id(env_id)) else ""
    if not near and name in old_ids:
        near = " It is registered only with the old gym package, not gymnasium."
    how = "If a package or a file of yours registers it, name that too: --env module:Id"
    return UsageError(f"{env_id!r} is not a known environment.{near} {how}")


def refuse_actions(env_id: str, space: gym.Space) -> UsageError:
    """The error for a working environment that was given to the wrong script."""
    if isinstance(space, DiscreteBatch.action_kinds):
        scripts = "ddqn_atari.py, a2c_atari.py or a3c_discrete.py"
        return UsageError(f"{env_id} has {type(space).__name__} actions: use {scripts}")
    if isinstance(space, gym.spaces.Box):
        return UsageError(f"{env_id} has continuous actions: use a3c_continuous.py or rdpg.py")
    return UsageError(
        f"{env_id} has actions {space}. "
        "Wrap it to have Discrete, MultiDiscrete, MultiBinary or Box actions"
    )


def users_own_common() -> str | None:
    """The file of a `common` of the user's that ours hides, as happens when run from a clone."""
    ours = sys.modules.get("common")
    if __package__ != "common.harness" or not hasattr(ours, "harness"):  # a bundle hides nothing
        return None
    for folder in [os.getcwd(), *sys.path]:
        spec = importlib.machinery.PathFinder.find_spec("common", [folder])
        if spec and spec.origin and not os.path.samefile(spec.origin, str(ours and ours.__file__)):
            return spec.origin
    return None


def take_out_common() -> dict[str, ModuleType]:
    loaded = [name for name in sys.modules if name.split(".")[0] == "common"]
    return {name: sys.modules.pop(name) for name in loaded}


@contextlib.contextmanager
def users_imports() -> Iterator[None]:
    """Within this the working directory is searched first, and `common` means the user's."""
    first = [os.getcwd()]
    if theirs := users_own_common():
        first.append(os.path.dirname(theirs.removesuffix(os.sep + "__init__.py")))
    ours = take_out_common() if theirs else {}
    sys.modules.update(USERS_COMMON if theirs else {})
    sys.path[:0] = first
    try:
        yield
    finally:
        for folder in first:
            sys.path.remove(folder)
        if first[0] not in sys.path:  # for later imports. Last, since workers must find our common
            sys.path.append(first[0])
        if theirs:
            USERS_COMMON.update(take_out_common())
            sys.modules.update(ours)


def import_for(env_id: str) -> None:
    module = env_id.rpartition(":")[0]
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        cause = describe(error)
        if isinstance(error, ModuleNotFoundError) and error.name == "gym":
            cause = f"It is written for the old gym package, not gymnasium. {PORT_TO_GYMNASIUM}"
        if isinstance(error, ImportError) and str(error.name).split(".")[0] == "common":
            cause += f". {COMMON_CLASH}"
        raise UsageError(f"--env {env_id}: cannot import {module}. {cause}") from error


def make_by_id(env_id: str, **kwargs: Any) -> gym.Env:
    """gym.make, which also looks for `module:Id` in the working directory and explains failures."""
    if env_id == MADE_BY_USER:
        raise UsageError("this run's environment came from make_env: use that program again")
    if shows_ram(kwargs) and atari_game(env_id):
        return make_ram_game(env_id, disable_env_checker=True, **kwargs)
    module, _, name = env_id.rpartition(":")
    with users_imports() if module else contextlib.nullcontext():
        if module:
            import_for(env_id)
        specs = [s for s in gym.registry.values() if name in (s.id, s.id.rpartition("-v")[0])]
        specs.sort(key=lambda spec: (spec.id == name, spec.version or 0))  # else the newest
        if not specs or "ale_py" in str(specs[-1].entry_point):
            raise refuse_id(env_id)
        try:
            return gym.make(specs[-1].id, disable_env_checker=True, **kwargs)
        except gym.error.DependencyNotInstalled as error:
            raise UsageError(f"{env_id} needs an extra: {error}") from error
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot make {env_id}. {describe(error)}") from error
