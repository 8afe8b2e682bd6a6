"""Which Atari game an id stands for, however it is spelled."""

import re

import gymnasium as gym

ATARI_ID = re.compile(r"(?:ale_py:)?(?:ALE/)?(\w+?)(?:NoFrameskip|Deterministic)?(-v[045])?", re.I)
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
