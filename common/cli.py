"""How a command line becomes settings, and a failure an exit code."""

import argparse
import functools
import json
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym

from common.checkpoint import load_checkpoint, plain_copy
from common.envs import atari_game, on_atari
from common.utils import RunError, UsageError, say

Presets = dict[str, dict[str, Any]]

# These belong to one invocation, and are never taken from a checkpoint.
OF_EVAL = {"video", "render", "deterministic"}
NEVER_SAVED = OF_EVAL | {"argv", "run_dir", "resume", "max_minutes", "eval"}
# These say where and for how long to train. A resume may change them, and the learning rates.
OF_ONE_RUN = {"device", "processes", "parallel_envs", "bfloat16", "target_return"}
FREE = NEVER_SAVED | OF_ONE_RUN | {"total_steps", "tensorboard", "lr", "critic_lr", "actor_lr"}
FREE |= {"save_every", "eval_every", "eval_episodes", "save_freq", "print_freq"}
NOT_INHERITED = OF_ONE_RUN | {"critic_warmup", "eval_every", "strict", "clips_outliers"}
# The weights depend on these, so --init-from keeps them even under another preset.
OF_THE_NETWORK = {"network", "dueling", "memory", "lstm_size", "min_variance", "normalize"}
OF_THE_NETWORK |= {"hidden_size", "previous_action", "skip_connection", "differences", "layer_norm"}
WITHHELD = "<withheld>"  # in an exported file, in place of a value of --env-kwargs


class HelpFormatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


def refuse(message: str) -> NoReturn:
    raise UsageError(f"{message}. See --help")


def parse_flags(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, script: str, presets: Presets
) -> argparse.Namespace:
    """Each overrides the last: the defaults, the preset, a checkpoint's settings, the flags."""
    parser.error = refuse  # type: ignore[method-assign]
    tables = (f"--preset {name}: {table or 'the defaults'}" for name, table in presets.items())
    parser.epilog = "\n\n".join(map(textwrap.fill, tables))
    parser.formatter_class, parser.allow_abbrev = HelpFormatter, False
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # or -1e2 is taken for a flag
    argv, defaults = list(sys.argv[1:] if argv is None else argv), vars(parser.parse_args([]))
    blank = argparse.Namespace(**dict.fromkeys(defaults))  # so that argparse fills in no default
    typed = {name: x for name, x in vars(parser.parse_args(argv, blank)).items() if x is not None}
    if "eval" in typed and typed.keys() & {"resume", "init_from"}:
        refuse("--eval plays, and --resume and --init-from train: give one of them")
    if "eval" not in typed and typed.keys() & OF_EVAL:
        refuse("--video, --render and --deterministic need --eval")
    if "resume" in typed and not typed.get("run_dir"):
        refuse("--resume needs --run-dir")

    saved = saved_settings(typed | {"argv": argv}, script, presets)
    chosen = {name: x for name, x in saved.items() if name in defaults} | typed
    preset = chosen.get("preset", next(iter(presets)))
    wants_atari = chosen.get("preset") in (None, "fast") and "general" in presets
    if wants_atari and not on_atari(argparse.Namespace(**defaults | chosen)):
        preset = "general"
    settings = defaults | presets[preset] | chosen
    return argparse.Namespace(**settings | {"preset": preset, "script": script, "argv": argv})


def saved_settings(typed: dict[str, Any], script: str, presets: Presets) -> dict[str, Any]:
    """Those of the checkpoint that --resume, --eval or --init-from names."""
    latest = Path(typed.get("run_dir", ""), "latest.pt")
    resuming = "resume" in typed and latest.exists()
    if (path := latest if resuming else typed.get("eval", typed.get("init_from"))) is None:
        return {}
    checkpoint = load_checkpoint(path, script)
    saved, dropped = checkpoint["config"], set(NEVER_SAVED)
    if resuming and checkpoint.get("on_target") and "total_steps" in typed:
        dropped |= {"target_return"} if typed["total_steps"] > saved["total_steps"] else set()
    if not resuming:
        dropped |= FREE if "eval" in typed else NOT_INHERITED
    if not resuming and typed.get("normalize", saved["normalize"]) != saved["normalize"]:
        refuse(f"{path} has its normalisers, so --normalize cannot change")
    same_presets = saved["preset"], saved["preset"].replace("general", "fast")
    is_other = typed.get("preset", saved["preset"]) not in same_presets
    chosen = {"preset", *(name for preset in presets.values() for name in preset)}
    if resuming and not checkpoint["step"]:  # it failed at once, and is being corrected
        dropped |= chosen if is_other or typed.get("env", saved["env"]) != saved["env"] else set()
    elif not resuming and is_other:
        dropped |= chosen - OF_THE_NETWORK

    # A file may be a stranger's, so it imports nothing, and hands nothing to the user's own code.
    wanted = ["--env", saved["env"]] if ":" in saved["env"] and "env" not in typed else []
    if typed.get("env", saved["env"]) != saved["env"]:
        dropped |= {"env_kwargs", "max_episode_steps"}
    elif saved["env_kwargs"] and not (resuming or "env_kwargs" in typed or is_harmless(saved)):
        wanted += ["--env-kwargs", json.dumps(saved["env_kwargs"])]
    if wanted:
        command = shlex.join([*typed["argv"], *wanted])
        raise UsageError(f"{path} chooses code to run. If you trust it, give the flags: {command}")
    return {name: x for name, x in saved.items() if name not in dropped}


def is_harmless(config: dict[str, Any]) -> bool:
    """Whether its --env-kwargs are all there, and go to a task of Gymnasium's or to Atari."""
    entry_point = getattr(gym.registry.get(config["env"]), "entry_point", "")
    built_in = str(entry_point).startswith("gymnasium.") or bool(atari_game(config["env"]))
    return built_in and WITHHELD not in (config["env_kwargs"] or {}).values()


def for_task(args: argparse.Namespace, env_id: str, parse_args: Any) -> argparse.Namespace:
    """Parse again, since settings follow from the task and from what a program has changed."""
    parsed, now = vars(parse_args(args.argv)), plain_copy(vars(args)) | {"env": env_id}
    changed = {name: x for name, x in now.items() if x != parsed.get(name)}
    leading = [name for name in ("env", "preset", "run_dir", "init_from") if changed.get(name)]
    flags = [f"--{name.replace('_', '-')}={changed.pop(name)}" for name in leading]
    wanted = parse_args([*args.argv, *flags, *["--resume"] * bool(args.resume)])
    return argparse.Namespace(**vars(wanted) | changed)


def with_exit_code(main: Callable[..., None]) -> Callable[..., int]:
    """Report an expected failure in one line. A bug keeps its traceback."""

    @functools.wraps(main)
    def wrapped(argv: Sequence[str] | None = None) -> int:
        try:
            main(argv)
        except SystemExit as stop:  # an environment's sys.exit(0) must not pass for success
            if not {"-h", "--help"} & {*(sys.argv if argv is None else argv)}:
                say(f"error: stopped by sys.exit({stop.code!r})")
                return 1
        except KeyboardInterrupt as stop:  # Run gives the signal's number. Ctrl-C's is 2
            return 128 + int(stop.args[0] if stop.args else 2)
        except (UsageError, gym.error.DependencyNotInstalled, RunError, OSError) as error:
            say(f"error: {error}")
            return 1 if isinstance(error, RunError | OSError) else 2
        return 0

    return wrapped
