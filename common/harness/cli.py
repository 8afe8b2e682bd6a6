"""The flags of a run and of `--eval`, and how they combine with saved settings."""

import argparse
import difflib
import json
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.flags import FlagParser, add_device_flag, count, positive, positive_count, real
from common.harness.advice import MADE_BY_USER
from common.harness.checkpoint import load_checkpoint
from common.harness.init_from import SHAPES_THE_NETWORK, critic_warmup_after, schedule_start_after

# Settings that belong to one invocation, and so are never taken from a checkpoint.
NEVER_SAVED = {"run_dir", "resume", "max_minutes", "eval", "video", "render"}
FREE_ON_RESUME = NEVER_SAVED | {"total_steps", "target_return", "device", "processes"}
FREE_ON_RESUME |= {"save_every", "save_freq", "print_freq", "tensorboard"}
FREE_ON_RESUME |= {"eval_every", "eval_episodes"}
FREE_ON_EVAL = FREE_ON_RESUME | {"env", "env_kwargs", "seed", "max_episode_steps"}


def learning_rates(settings: dict[str, Any]) -> set[str]:
    """They may change on a resume too, as after a NaN. The run records it."""
    return {name for name in settings if re.fullmatch(r"(\w+_)?lr", name) and name != "anneal_lr"}


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        wanted = """a JSON object such as '{"g": 9.81}'"""
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}") from None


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


class Settings(argparse.Namespace):
    """Settings that know their command line and their preset's table. `vars` shows neither."""

    __slots__ = ("argv", "table")


def for_its_task(
    args: argparse.Namespace, env_id: str, parse_args: Callable[..., argparse.Namespace] | None
) -> argparse.Namespace:
    """The settings for a task that a program chose after parsing, which may have other defaults."""
    if not (parse_args and hasattr(args, "argv")):
        return argparse.Namespace(**vars(args) | {"env": env_id})
    before = vars(parse_args(args.argv))
    after = parse_args([*args.argv, "--env", env_id])
    # What the program has set for itself stays.
    vars(after).update({k: x for k, x in vars(args).items() if k not in before or before[k] != x})
    after.env = env_id
    return after


class Parser(FlagParser):
    """Adds the flags of the harness. `aliases` gives one of the shared flags a second spelling."""

    def __init__(
        self,
        script: str,
        doc: str | None,
        presets: dict[str, dict[str, Any]],
        device: bool = True,
        aliases: dict[str, str] | None = None,
    ) -> None:
        super().__init__(doc, presets)
        if device:
            add_device_flag(self)
        self.tables = presets  # a script may swap one for another in `self.presets`
        self.script, self.prog = script, " ".join(launch_command(script))
        self.usage = "%(prog)s [--env ID] [--preset NAME] [--eval CHECKPOINT] [flags]"
        examples = re.findall(r"^ +python \S+( .*)", doc or "", re.MULTILINE)
        self.epilog = "\n".join(["examples:", *(f"    {self.prog}{flags}" for flags in examples)])
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        self._option_string_actions["--env-kwargs"].type = json_object  # it says what is wanted

        def add(flag: str, help: str, **options: Any) -> None:
            group.add_argument(flag, help=help, **options)

        group = self.add_argument_group("stopping early (each saves, and the run can be resumed)")
        add("--max-minutes", "wall time of this invocation", type=positive)
        add("--target-return", "mean of the last 20 training episodes", type=real)
        group = self.add_argument_group("run folder")
        add("--run-dir", "default: runs/<script>-<env>-<seed>-<time>", metavar="DIR")
        add("--resume", "continue the run in --run-dir, or start it", action="store_true")
        add("--save-every", "steps between saves; 0 saves only at the end", type=count)
        add("--eval-every", "steps between evaluations; 0 for none", type=count)
        add("--tensorboard", "also write event files", action=argparse.BooleanOptionalAction)
        group = self.add_argument_group("training on from a saved agent")
        add("--init-from", "start a new run with its agent and its settings", metavar="CHECKPOINT")
        add("--schedule-start", "the step at which schedules start; by default, the file's",
            type=count, default=0)  # fmt: skip
        group = self.add_argument_group("evaluation")
        add("--eval", "play this file instead of training; prints JSON", metavar="CHECKPOINT")
        add("--eval-episodes", "whole episodes to play", type=positive_count, default=10)
        add("--video", "with --eval: write an .mp4 or a short .gif", metavar="FILE")
        add("--render", "with --eval: play in a window", action="store_true")
        for flag, alias in (aliases or {}).items():
            self._option_string_actions[alias] = self._option_string_actions[flag]
            self._option_string_actions[flag].option_strings += [alias]  # type: ignore[operator]

    def format_help(self) -> str:
        """Give each flag its default, and its value in each preset that has another."""
        for action in self._actions:
            values = [] if action.default in (None, argparse.SUPPRESS) else [action.default]
            shown = [f"default: {value}" for value in values] + [
                f"{name}: {preset[action.dest]}"
                for name, preset in self.presets.items()
                if preset.get(action.dest) is not None
            ]
            action.help = f"{action.help} ({'; '.join(shown)})" if shown else action.help
            if action.type and not action.metavar:
                action.metavar = "N" if action.type in (count, positive_count) else "X"
        return super().format_help()

    def given(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """Only the settings that the command line spells out."""
        if unknown := self.parse_known_args(argv)[1]:
            near = difflib.get_close_matches(unknown[0], self._option_string_actions, n=1)
            self.error(
                f"unknown argument {unknown[0]}" + (f" (nearest: {near[0]})" if near else "")
            )
        return super().given(argv)

    def flag(self, name: str) -> str:
        """The flag that gives this setting."""
        return next(action.option_strings[0] for action in self._actions if action.dest == name)

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """Defaults, then the preset or a checkpoint's saved settings, then the explicit flags."""
        defaults, given = vars(self.parse_args([])), self.given(argv)
        base = self.presets[given.get("preset", defaults["preset"])]
        table = next((name for name, held in self.tables.items() if held is base), None)
        if "" in (given.get(name) for name in ("eval", "run_dir", "video", "init_from")):
            self.error("--eval, --init-from, --run-dir and --video cannot be an empty string")
        if "resume" in given and "run_dir" not in given and "eval" not in given:
            self.error("--resume needs --run-dir")
        if "eval" in given:
            for name in given.keys() & {"resume", "init_from"}:
                self.error(f"--eval plays and {self.flag(name)} trains: give one of them")
            base = self.saved(given["eval"], given, FREE_ON_EVAL)
            base = {name: base[name] for name in base.keys() - FREE_ON_RESUME}
        elif given.keys() & {"video", "render"}:
            self.error("--video and --render need --eval CHECKPOINT")
        elif "resume" in given and (latest := Path(given["run_dir"], "latest.pt")).exists():
            base, table = self.saved(latest, given, FREE_ON_RESUME | learning_rates(defaults)), None
        elif "init_from" in given:
            base, table = self.inherited(given, defaults), None
        args = Settings(**defaults | base | given, script=self.script)
        args.argv, args.table = list(sys.argv[1:] if argv is None else argv), table
        return args

    def inherited(self, given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        """The settings that --init-from takes from its file."""
        path = given["init_from"]
        saved = self.saved(path, given, defaults.keys() - SHAPES_THE_NETWORK)
        checkpoint = load_checkpoint(path, self.script)
        dropped = {"target_return", "device", "processes"}  # of that run and that machine alone
        if given.get("env", saved["env"]) != saved["env"]:
            dropped |= {"env_kwargs", "max_episode_steps"}
        shape = {name: saved[name] for name in saved.keys() & SHAPES_THE_NETWORK}
        preset = self.presets.get(given.get("preset", saved["preset"]), {})
        if given.get("preset", saved["preset"]) != saved["preset"]:
            # The file's own preset may have changed since, so no value shows what its user chose.
            dropped = dropped.union(*self.tables.values())
        kept = {k: v for k, v in saved.items() if k not in dropped}
        base = {k: v for k, v in preset.items() if k in dropped} | kept | shape
        settings = defaults | base | given
        base["schedule_start"] = schedule_start_after(checkpoint, settings)
        if "critic_warmup" in defaults:
            base["critic_warmup"] = critic_warmup_after(checkpoint, settings)
        return {name: base[name] for name in base.keys() & defaults.keys()}

    def corrected(self, saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """All the saved settings, save that another preset replaces what the first had chosen."""
        if given.get("preset", saved["preset"]) == saved["preset"]:
            return saved
        implied = vars(self.parse_args([])) | self.presets.get(saved["preset"], {})
        chosen = {name: value for name, value in saved.items() if implied.get(name) != value}
        preset = self.presets[given["preset"]]
        return preset | {
            k: v for k, v in chosen.items() if implied.get(k) is not None or k not in preset
        }

    def saved(self, path: str | Path, given: dict[str, Any], free: set[str]) -> dict[str, Any]:
        """A checkpoint's settings, once it is clear that the flags agree with them."""
        checkpoint = load_checkpoint(path, self.script)
        saved = {k: v for k, v in checkpoint["config"].items() if k not in {"script", *NEVER_SAVED}}
        if ":" in saved["env"] and "env" not in given:
            raise UsageError(
                f"{path} names an environment that imports a module. "
                f"If you trust it, give it yourself: --env {saved['env']}"
            )
        trained = vars(self.parse_args([])) | saved  # a setting that it lacks had its default
        for name in sorted(given.keys() - free):
            if trained[name] not in (given[name], MADE_BY_USER):
                if checkpoint["step"] == 0 and "resume" in given and path != given.get("init_from"):
                    return self.corrected(saved, given)  # it failed at once: this is no clash
                mend = "start a new run" + " without --init-from" * (path == given.get("init_from"))
                raise UsageError(
                    f"{path} was trained with {self.flag(name)} {trained[name]}, "
                    f"not {given[name]}. Leave that flag out, or {mend}"
                )
        if checkpoint.get("on_target") and given.get("total_steps", 0) > saved["total_steps"]:
            saved["target_return"] = None  # asking for more steps means going past the old target
        return saved
