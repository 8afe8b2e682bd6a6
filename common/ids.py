"""Which Atari game an id stands for, however it is spelled, and which variant of it."""

import json
import re
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from common.errors import UsageError, WrongTask

ATARI_ID = re.compile(r"(?:ale_py:)?(?:ALE/)?(\w+?)(?:NoFrameskip|Deterministic)?(-v[045])?", re.I)
ONE_GAME = "ale_py:AtariEnv"
TWO_PLAYER_ROMS = {"combat", "joust", "maze_craze", "warlords"}  # loading one ends the process


def atari_roms() -> dict[str, str]:
    """ROM names by game: {"SpaceInvaders": "space_invaders", ...}."""
    try:
        from ale_py import roms  # here, so that a task other than Atari needs no ale-py
    except ImportError:
        return {}
    playable = sorted(set(roms.get_all_rom_ids()) - TWO_PLAYER_ROMS)
    return {rom.title().replace("_", ""): rom for rom in playable}


def atari_game(env_id: str) -> tuple[str, float] | None:
    """The ROM and the chance of a sticky action that an id stands for; None if it is not Atari."""
    if env_id in gym.registry and "ale_py" not in str(gym.registry[env_id].entry_point):
        return None  # somebody's own Tennis-v0
    if match := ATARI_ID.fullmatch(env_id):
        for game, rom in atari_roms().items():
            if game.lower() == match[1].replace("_", "").lower():
                return rom, 0.25 if (match[2] or "").lower() in ("-v0", "-v5") else 0.0
    return None


def shows_ram(env_kwargs: Any) -> bool:
    return bool(env_kwargs) and env_kwargs.get("obs_type") == "ram"


def game_options(env_id: str, env_kwargs: Any) -> dict[str, Any]:
    """An Atari game's --env-kwargs, checked."""
    options = {name: x for name, x in (env_kwargs or {}).items() if x is not None}
    for name, value in options.items():
        allowed: Any = {"full_action_space": [False, True], "obs_type": ["ram"]}.get(name)
        if name in ("mode", "difficulty"):
            rom, _ = atari_game(env_id) or ("", 0)
            game: Any = load_env_creator(ONE_GAME)(game=rom)
            allowed = (
                game.ale.getAvailableModes()
                if name == "mode"
                else game.ale.getAvailableDifficulties()
            )
        if allowed is None:
            raise UsageError(
                f"on Atari --env-kwargs takes no {name}: only mode, difficulty, "
                "full_action_space and obs_type"
            )
        if not any(value == one and type(value) is type(one) for one in allowed):
            raise UsageError(
                f"{env_id} takes a {name} of {json.dumps(allowed)[1:-1]}, not {value!r}"
            )
    return options


def make_ram_game(env_id: str, **kwargs: Any) -> gym.Env:
    """The game as a task like any other, which shows the console's 128 bytes."""
    if not (shows_ram(kwargs) and (game := atari_game(env_id))):
        raise WrongTask(f"{env_id} is an Atari game, which this script does not play")
    ours = "max_episode_steps", "disable_env_checker", "render_mode"
    game_options(env_id, {name: x for name, x in kwargs.items() if name not in ours})
    rules = {"game": game[0], "repeat_action_probability": game[1], "frameskip": 4}
    spec = EnvSpec(game[0], ONE_GAME, kwargs=rules, max_episode_steps=27_000)
    return gym.make(spec, **kwargs)
