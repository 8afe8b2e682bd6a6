"""The flags of a run and of `--eval`, and which of a checkpoint's settings each takes over."""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UsageError
from common.flags import count, positive, positive_count, real
from common.harness.advice import MADE_BY_USER
from common.harness.checkpoint import agent_file, as_json, load_checkpoint
from common.harness.env_kwargs import kwargs_from_a_file
from common.harness.migrate import FORMAT_1_FLAGS
from common.settings import FlagParser, Settings

# Settings that belong to one invocation, and so are never taken from a checkpoint.
NEVER_SAVED = {"script", "run_dir", "resume", "max_minutes", "eval", "video", "render"}
NEVER_SAVED |= {"deterministic"}
OF_THE_MACHINE = {"device", "processes", "parallel_envs", "bfloat16"}
FREE_ON_RESUME = NEVER_SAVED | OF_THE_MACHINE | {"total_steps", "target_return", "tensorboard"}
FREE_ON_RESUME |= {"save_every", "eval_every", "eval_episodes"}
ENCODER_SHAPE = {"normalize", "image_layout", "hidden_size", "action_masks"}
RAMP_UPDATES = 200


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


def without(settings: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def is_another_task(saved: dict[str, Any], now: dict[str, Any]) -> bool:
    """What a program makes itself could be anything."""
    tasks = [(task["env"], as_json(task["env_kwargs"] or None)) for task in (saved, now)]
    return tasks[0] != tasks[1] or now["env"] == MADE_BY_USER


class Parser(FlagParser):
    """Adds the flags of the harness, and the settings that come from a checkpoint."""

    def __init__(
        self,
        script: str,
        doc: str | None,
        presets: dict[str, dict[str, Any]],
        rates: Sequence[str],  # learning rates. A resume may change them, and records that
        shape: Sequence[str] = (),  # settings that the weights depend on, which --init-from keeps
        free: Sequence[str] = (),  # the script's own that have no bearing on what is learned
    ) -> None:
        super().__init__(doc, presets)
        self.script, self.prog = script, " ".join(launch_command(script))
        self.rates, self.shape = set(rates), ENCODER_SHAPE | set(shape)
        self.free = FREE_ON_RESUME | set(free)
        self.usage = "%(prog)s [--env ID] [--preset NAME] [--eval CHECKPOINT] [flags]"
        examples = re.findall(r"^ +python \S+( .*)", doc or "", re.MULTILINE)
        self.epilog = "\n".join(["examples:", *(f"    {self.prog}{flags}" for flags in examples)])
        self.set_defaults(script=script)
        add = self.group("stopping early (each saves, and the run can be resumed)")
        add("--max-minutes", help="wall time of this invocation", type=positive)
        add("--target-return", help="mean of the last 20 training episodes", type=real)
        add = self.group("run folder")
        add("--run-dir", help="default: runs/<script>-<env>-<seed>-<time>", metavar="DIR")
        add("--resume", help="continue the run in --run-dir, or start it", action="store_true")
        add("--save-every", help="steps between saves; 0 saves only at the end", type=count)
        add("--eval-every", help="steps between evaluations; 0 for none", type=count)
        add("--tensorboard", help="also write event files", action=argparse.BooleanOptionalAction)
        add = self.group("training on from a saved agent")
        add(
            "--init-from",
            help="start a new run with its agent and its settings",
            metavar="CHECKPOINT",
        )
        add(
            "--schedule-start", help="the step that schedules start at; else the file's", type=count
        )
        add("--lr-ramp", help="updates over which the learning rate rises; else 200", type=count)
        self.set_defaults(schedule_start=0, lr_ramp=0)
        add = self.group("evaluation")
        add(
            "--eval",
            help="play this file, or this run's best.pt; prints JSON",
            metavar="CHECKPOINT",
        )
        add("--eval-episodes", help="whole episodes to play", type=positive_count, default=10)
        add(
            "--deterministic", help="with --eval: the best or likeliest action", action="store_true"
        )
        add("--video", help="with --eval: write an .mp4 or a short .gif", metavar="FILE")
        add("--render", help="with --eval: play in a window", action="store_true")

    def hint(self, unknown: str) -> str:
        known = [
            new for new in FORMAT_1_FLAGS.get(unknown, []) if new in self._option_string_actions
        ]
        return f". It is now spelled {known[0]}" if known else super().hint(unknown)

    def settled(self, args: argparse.Namespace, own_env: bool) -> Settings:
        """The settings to train with, given what a program has changed since they were parsed."""
        typed, merged = (args.typed, args.merged) if isinstance(args, Settings) else ({}, {})
        assigned = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in vars(args).items()
            if name not in merged or as_json(value) != as_json(merged[name])
        }
        return self.merge(typed, assigned | {"env": MADE_BY_USER if own_env else args.env})

    def asks_for_evaluation(self, args: argparse.Namespace) -> bool:
        """Whether periodic evaluation is the user's choice, now or when the run began."""
        usual = self.defaults["eval_every"]
        usual = usual(args) if callable(usual) else usual
        return bool(args.eval_every and ("eval_every" in args.typed or args.eval_every != usual))

    def saved(self, given: dict[str, Any]) -> dict[str, Any]:
        if "" in (given.get(name) for name in ("eval", "run_dir", "video", "init_from")):
            self.error("--eval, --init-from, --run-dir and --video cannot be an empty string")
        if given.get("eval"):
            if given.get("resume") or given.get("init_from"):
                self.error("--eval plays, and --resume and --init-from train: give one of them")
            return self.to_evaluate(str(agent_file(given["eval"])), given)
        if any(given.get(name) for name in ("video", "render", "deterministic")):
            self.error("--video, --render and --deterministic need --eval CHECKPOINT")
        if given.get("resume"):
            if not given.get("run_dir"):
                self.error("--resume needs --run-dir")
            if (latest := Path(given["run_dir"], "latest.pt")).exists():
                return self.to_resume(latest, given)
        return self.to_start_from(given["init_from"], given) if given.get("init_from") else {}

    def to_evaluate(self, path: str, given: dict[str, Any]) -> dict[str, Any]:
        _, saved = self.read(path, given)
        free = self.free | {"env", "env_kwargs", "seed", "max_episode_steps"}
        self.refuse_clashes(path, saved, without(given, free))
        return without(saved, self.free) | {"env_kwargs": kwargs_from_a_file(path, saved, given)}

    def to_resume(self, path: Path, given: dict[str, Any]) -> dict[str, Any]:
        checkpoint, saved = self.read(path, given)
        if checkpoint["step"] == 0:  # it failed at once, so a flag that differs is a correction
            implied = self.defaults | self.presets.get(saved["preset"], {})
            if self.preset_for(saved | given) != saved["preset"]:
                saved = without(saved, {k for k in self.governed() if saved.get(k) == implied[k]})
            return without(saved, self.derived(saved))
        self.refuse_clashes(path, saved, without(given, self.free | self.rates))
        if checkpoint.get("on_target") and given.get("total_steps", 0) > saved["total_steps"]:
            saved["target_return"] = None  # asking for more steps means going past the old target
        return saved

    def to_start_from(self, path: str, given: dict[str, Any]) -> dict[str, Any]:
        _, saved = self.read(path, given)
        shape = {name: given[name] for name in given.keys() & self.shape}
        self.refuse_clashes(path, saved, shape, "start a new run without --init-from")
        dropped = OF_THE_MACHINE | self.derived(saved) | {"target_return"}
        if given.get("env", saved["env"]) != saved["env"]:
            dropped |= {"env_kwargs", "max_episode_steps"}
        if self.preset_for(saved | given) != saved["preset"]:
            # The file's own preset may have changed since, so no value shows what its user chose.
            dropped |= self.governed() - self.shape
        kept = {k: x for k, x in saved.items() if k in self.defaults and k not in dropped}
        if kept.get("env_kwargs"):
            kept["env_kwargs"] = kwargs_from_a_file(path, saved, given)
        if is_another_task(saved, self.defaults | kept | given):  # an older way may not suit it
            kept = without(kept, {"return_scaling"})
        return kept | {"lr_ramp": RAMP_UPDATES}

    def governed(self) -> set[str]:
        """The settings that some preset chooses."""
        return {name for preset in self.presets.values() for name in preset}

    def derived(self, saved: dict[str, Any]) -> set[str]:
        """The saved settings that merely followed from others, and are to follow them again."""
        then = argparse.Namespace(**self.defaults | saved)
        return {k for k, x in self.defaults.items() if callable(x) and saved.get(k) == x(then)}

    def read(self, path: str | Path, given: dict[str, Any]) -> tuple[dict, dict[str, Any]]:
        """A checkpoint, and its settings."""
        checkpoint = load_checkpoint(path, self.script)
        saved = without(checkpoint["config"], NEVER_SAVED)
        if ":" in saved["env"] and "env" not in given:
            raise UsageError(
                f"{path} names an environment that imports a module. "
                f"If you trust it, give it yourself: --env {saved['env']}"
            )
        return checkpoint, saved

    def refuse_clashes(
        self, path: str | Path, saved: dict[str, Any], given: dict[str, Any], mend: str = ""
    ) -> None:
        for name in sorted(given.keys() & saved.keys() & self.defaults.keys()):
            then, now = saved[name], given[name]
            now = self.preset_for(saved | given) if name == "preset" else now
            if then != now and as_json(then) != as_json(now) and MADE_BY_USER not in (then, now):
                raise UsageError(
                    f"{path} was trained with --{name.replace('_', '-')} {then}, not {now}. "
                    f"Leave that flag out, or {mend or 'start a new run'}"
                )
