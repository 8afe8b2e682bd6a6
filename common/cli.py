"""The flags that all five scripts share, and how flags, presets and saved settings combine."""

import argparse
import difflib
import json
import math
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from common.checkpoint import load_checkpoint
from common.errors import UsageError
from common.ids import MADE_BY_USER

# Settings that belong to one invocation, and so are never taken from a checkpoint.
NEVER_SAVED = {"run_dir", "resume", "max_minutes", "eval", "video", "render"}
FREE_ON_RESUME = NEVER_SAVED | {"total_steps", "target_return", "device", "processes"}
FREE_ON_RESUME |= {"save_every", "save_freq", "print_freq", "tensorboard"}
FREE_ON_RESUME |= {"eval_every", "eval_episodes"}
FREE_ON_EVAL = FREE_ON_RESUME | {"env", "env_kwargs", "seed", "max_episode_steps"}


def number(wanted: str, allowed: Callable[[float], bool], whole: bool = False) -> Any:
    """An argparse type for finite numbers in a range. Whole ones may be written as 1e6."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or not allowed(value) or (whole and value % 1):
            raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")
        return (int(text) if text.isdecimal() else int(value)) if whole else value

    return parse


count = number("a whole number, 0 or more", lambda x: x >= 0, whole=True)
positive_count = number("a whole number, 1 or more", lambda x: x >= 1, whole=True)
real = number("a finite number", lambda x: True)
positive = number("a number above 0", lambda x: x > 0)
non_negative = number("a number, 0 or more", lambda x: x >= 0)
fraction = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
decay_rate = number("a number from 0 to below 1", lambda x: 0 <= x < 1)


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(
            f"needs a JSON object such as '{{\"g\": 9.81}}', not {text!r}"
        ) from None


def launch_command(script: str) -> list[str]:
    """The words that start this script: an installed command, a renamed copy, or its own name."""
    program = Path(sys.argv[0] if sys.argv else "")
    if program.stem == script.replace("_", "-") and program.suffix != ".py":
        return [program.stem]
    is_main = getattr(sys.modules.get("__main__"), "SCRIPT", None) == script
    return ["python", str(program) if is_main else f"{script}.py"]


def resume_command(args: argparse.Namespace, folder: Path) -> str:
    words = launch_command(args.script)
    if (
        words[0] == "python"
        and Path(shutil.which("python") or "").parent != Path(sys.executable).parent
    ):
        words[0] = sys.executable  # as after `make demo`, which activates no environment
    mine = args.env == MADE_BY_USER
    words = [*([] if mine else words), "--resume", "--run-dir", str(folder)]
    words += ["--env", args.env] if ":" in args.env else []
    quoted = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
    return f"your own program, and these arguments: {quoted}" if mine else quoted


class Parser(argparse.ArgumentParser):
    """An argument parser that starts with the shared flags. `parse` returns the run's settings."""

    def __init__(
        self,
        script: str,
        doc: str | None,
        presets: dict[str, dict[str, Any]],
        device: bool = True,
        aliases: dict[str, str] | None = None,
    ) -> None:
        program = " ".join(launch_command(script))
        examples = re.findall(r"^ +python \S+( .*)", doc or "", re.MULTILINE)
        super().__init__(
            prog=program,
            usage="%(prog)s [--env ID] [--preset NAME] [--eval CHECKPOINT] [flags]",
            description=(doc or script).splitlines()[0],
            epilog="\n".join(["examples:", *(f"    {program}{flags}" for flags in examples)]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.script, self.presets = script, presets

        def add(flag: str, help: str, **options: Any) -> None:
            spellings = [flag, aliases[flag]] if aliases and flag in aliases else [flag]
            group.add_argument(*spellings, help=help, **options)

        group = self.add_argument_group("task")
        add("--env", "a Gymnasium id; module:Id imports the module first", metavar="ID")
        add("--env-kwargs", "passed to a non-Atari environment", type=json_object, metavar="JSON")
        add("--max-episode-steps", "cut episodes at this length", type=positive_count)
        add("--preset", "a table of defaults; explicit flags win", choices=list(presets))
        add("--seed", "seeds every random stream", type=count, default=1)
        if device:
            devices = ["auto", "cpu", "cuda", "mps"]
            add("--device", "auto is CUDA if present, else CPU", choices=devices, default="auto")
        group = self.add_argument_group("stopping (each saves, and the run can be resumed)")
        add("--total-steps", "over all environments, from the run's start", type=positive_count)
        add("--max-minutes", "wall time of this invocation", type=positive)
        add("--target-return", "mean of the last 20 training episodes", type=real)
        group = self.add_argument_group("run folder")
        add("--run-dir", "default: runs/<script>-<env>-<seed>-<time>", metavar="DIR")
        add("--resume", "continue the run in --run-dir, or start it", action="store_true")
        add("--save-every", "steps between saves; 0 saves only at the end", type=count)
        add("--eval-every", "steps between evaluations; 0 for none", type=count)
        add("--tensorboard", "also write event files", action=argparse.BooleanOptionalAction)
        group = self.add_argument_group("evaluation")
        add("--eval", "play this file instead of training; prints JSON", metavar="CHECKPOINT")
        add("--eval-episodes", "whole episodes to play", type=positive_count, default=10)
        add("--video", "with --eval: write an .mp4 or a short .gif", metavar="FILE")
        add("--render", "with --eval: play in a window", action="store_true")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help")

    def format_help(self) -> str:
        """Give each flag its default, and its value in each preset that has another."""
        for action in self._actions:
            values = [] if action.default in (None, argparse.SUPPRESS) else [action.default]
            shown = [f"default: {value}" for value in values] + [
                f"{name}: {preset[action.dest]}"
                for name, preset in self.presets.items()
                if action.dest in preset
            ]
            action.help = f"{action.help} ({'; '.join(shown)})" if shown else action.help
            if action.type and not action.metavar:
                action.metavar = "N" if action.type in (count, positive_count) else "X"
        return super().format_help()

    def given(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """Only the settings that the command line spells out."""
        blank = argparse.Namespace(**dict.fromkeys(vars(self.parse_args([])), ...))
        parsed, unknown = self.parse_known_args(argv, blank)
        if unknown:
            near = difflib.get_close_matches(unknown[0], self._option_string_actions, n=1)
            self.error(
                f"unknown argument {unknown[0]}" + (f" (nearest: {near[0]})" if near else "")
            )
        return {name: value for name, value in vars(parsed).items() if value is not ...}

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """Defaults, then the preset or a checkpoint's saved settings, then the explicit flags."""
        defaults, given = vars(self.parse_args([])), self.given(argv)
        base = self.presets[given.get("preset", defaults["preset"])]
        if "" in (given.get("eval"), given.get("run_dir"), given.get("video")):
            self.error("--eval, --run-dir and --video each need a path, not an empty string")
        if "eval" in given:
            if "resume" in given:
                self.error("--eval plays and --resume trains: give one of them")
            base = self.saved(given["eval"], given, FREE_ON_EVAL)
            base = {name: base[name] for name in base.keys() - FREE_ON_RESUME}
        elif given.keys() & {"video", "render"}:
            self.error("--video and --render need --eval CHECKPOINT")
        elif "resume" in given:
            if "run_dir" not in given:
                self.error("--resume needs --run-dir")
            if (latest := Path(given["run_dir"], "latest.pt")).exists():
                base = self.saved(latest, given, FREE_ON_RESUME) or base
        return argparse.Namespace(**defaults | base | given, script=self.script)

    def saved(self, path: str | Path, given: dict[str, Any], free: set[str]) -> dict[str, Any]:
        """A checkpoint's settings, once it is clear that the flags agree with them."""
        checkpoint = load_checkpoint(path, self.script)
        saved = {k: v for k, v in checkpoint["config"].items() if k not in {"script", *NEVER_SAVED}}
        if ":" in saved["env"] and "env" not in given:
            raise UsageError(
                f"{path} names an environment that imports a module. "
                f"If you trust it, give it yourself: --env {saved['env']}"
            )
        for name in sorted(given.keys() & saved.keys() - free):
            if saved[name] not in (given[name], MADE_BY_USER):
                if checkpoint["step"] == 0 and "resume" in given:
                    return {}  # it failed at once, so this is a correction and not a clash
                raise UsageError(
                    f"{path} was trained with --{name.replace('_', '-')} {saved[name]}, "
                    f"not {given[name]}. Leave that flag out, or start a new run"
                )
        if checkpoint.get("on_target") and given.get("total_steps", 0) > saved["total_steps"]:
            saved["target_return"] = None  # asking for more steps means going past the old target
        return saved
