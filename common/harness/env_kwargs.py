"""A checkpoint's --env-kwargs. A user's own environment may do anything with them."""

import json
import re
import shlex
from typing import Any

import gymnasium as gym

from common.errors import UsageError
from common.ids import atari_game

WITHHELD = "<withheld>"  # in an exported file, in place of a value
PATH = re.compile(r"[/\\]|^~|\w\.[A-Za-z]\w{1,4}\"")  # within JSON: a separator or a suffix


def is_gymnasiums(env_id: str) -> bool:
    specs = [s for s in gym.registry.values() if env_id in (s.id, s.id.rpartition("-v")[0])]
    return bool(specs) and all(str(spec.entry_point).startswith("gymnasium.") for spec in specs)


def kwargs_from_a_file(path: str, saved: dict[str, Any], given: dict[str, Any]) -> Any:
    """The stored arguments, if they can be used without being typed again."""
    kwargs, env_id = saved["env_kwargs"], given.get("env", saved["env"])
    if not kwargs or "env_kwargs" in given:
        return None
    if atari_game(env_id):  # which takes only a few harmless ones
        return kwargs if atari_game(saved["env"]) else None
    withheld = WITHHELD in kwargs.values()
    if withheld or not is_gymnasiums(env_id):
        advice = "Fill in their values" if withheld else "If you trust them, give them yourself"
        raise UsageError(
            f"{path} was trained with arguments for its environment. {advice}: "
            f"--env-kwargs {shlex.quote(json.dumps(kwargs))}. For none, give --env-kwargs '{{}}'"
        )
    return kwargs


def for_sharing(config: dict[str, Any]) -> dict[str, Any]:
    """The settings, less any path, and less the values of a user's own environment's arguments."""

    def is_path(value: Any) -> bool:
        return bool(PATH.search(json.dumps(value, ensure_ascii=False)))

    shared = {name: None if is_path(value) else value for name, value in config.items()}
    public = is_gymnasiums(config["env"]) or atari_game(config["env"])
    kwargs = (config["env_kwargs"] or {}).items()
    kwargs = {name: x if public and not is_path(x) else WITHHELD for name, x in kwargs}
    return shared | {
        "env": config["env"],
        "env_kwargs": kwargs or None,
        "run_dir": None,
        "init_from": None,
    }
