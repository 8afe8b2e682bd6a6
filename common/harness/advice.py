"""What to suggest when an environment's id will not do."""

import difflib
import importlib
import os
import re
import sys
from typing import Any

import gymnasium as gym

from common.errors import UsageError
from common.harness.exits import describe
from common.ids import TWO_PLAYER_ROMS, atari_game, atari_roms

MADE_BY_USER = "<make_env>"  # stands for the id when train() is handed an environment


def refuse_id(env_id: str) -> UsageError:
    """The error for an id that Gymnasium does not know, with the nearest one that works."""
    if atari_game(env_id):
        return UsageError(
            f"{env_id} is an Atari game: use ddqn_atari.py, a2c_atari.py or a3c_discrete.py"
        )
    module, colon, name = env_id.rpartition(":")
    version = found[0] if (found := re.search(r"-v[045]$", name)) else ""
    known = {game.lower(): game + version for game in atari_roms()}
    for other, spec in gym.registry.items():  # a later version replaces an earlier one
        if "ale_py" not in str(spec.entry_point) and not spec.namespace:
            known[spec.name.lower()] = module + colon + other
    stem = re.sub(r"^ale/|-ram|noframeskip|deterministic|-v\d+$", "", name.lower())
    nearest = known[difflib.get_close_matches(stem, known, n=1, cutoff=0)[0]]
    problem = "needs two players" if stem in TWO_PLAYER_ROMS else "is not a known environment"
    return UsageError(f"{env_id!r} {problem}. The nearest valid id is {nearest}")


def refuse_actions(env_id: str, space: gym.Space) -> UsageError:
    """The error for a working environment that was given to the wrong script."""
    if isinstance(space, gym.spaces.Discrete):
        return UsageError(f"{env_id} is not Atari and has Discrete actions: use a3c_discrete.py")
    if isinstance(space, gym.spaces.Box):
        return UsageError(f"{env_id} has continuous actions: use a3c_continuous.py or rdpg.py")
    return UsageError(f"{env_id} has actions {space}. Wrap it to have Discrete or Box actions")


def make_by_id(env_id: str, **kwargs: Any) -> gym.Env:
    """gym.make, which also looks for `module:Id` in the working directory and explains failures."""
    if env_id == MADE_BY_USER:
        raise UsageError("this run's environment came from make_env: use that program again")
    module, _, name = env_id.rpartition(":")
    if module:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        try:
            importlib.import_module(module)
        except Exception as error:
            raise UsageError(
                f"--env {env_id}: cannot import {module}. {describe(error)}"
            ) from error
    specs = [
        spec for spec in gym.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])
    ]
    if not specs or "ale_py" in str(specs[-1].entry_point):
        raise refuse_id(env_id)
    try:
        return gym.make(specs[-1].id, disable_env_checker=True, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"{env_id} needs an extra: {error}") from error
    except Exception as error:
        raise UsageError(f"cannot make {env_id}. {describe(error)}") from error
