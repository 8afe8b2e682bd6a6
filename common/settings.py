"""The flags that choose the task, and the one place where a run's settings are merged."""

import argparse
import difflib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from common.errors import UsageError
from common.flags import count, json_object, positive_count, up_to
from common.ids import atari_game, shows_ram

# These settings have no flag. A run of an earlier release has other values for them.
OF_A_RELEASE = {"return_scaling": "centred", "whole_images": True, "variance_floor": 1e-30}
OFF_ATARI = "on tasks other than Atari"
Condition = Callable[[argparse.Namespace], bool]


def on_atari(args: argparse.Namespace) -> bool:
    """Whether the agent sees an Atari game's screen. Its RAM is a task like any other."""
    return bool(atari_game(args.env)) and not shows_ram(args.env_kwargs)


def off_atari(args: argparse.Namespace) -> bool:
    return not on_atari(args)


def scales_returns(args: argparse.Namespace) -> bool:
    return bool(args.normalize and args.return_scaling != "none")


class Settings(argparse.Namespace):
    """`vars` gives the settings. They also remember which were typed, and what all came to."""

    __slots__ = ("merged", "typed")


class FlagParser(argparse.ArgumentParser):
    """The first preset is the default. A default may be a function of the other settings."""

    def __init__(self, doc: str | None, presets: dict[str, dict[str, Any]]) -> None:
        summary, as_written = (doc or "").split("\n")[0], argparse.RawDescriptionHelpFormatter
        super().__init__(description=summary, formatter_class=as_written, allow_abbrev=False)
        self.presets = presets
        self.conditions: dict[Any, Condition] = {}  # by group of flags
        add = self.group("task")
        add("--env", metavar="ID", help="the task; module:Id imports the module first")
        add("--max-episode-steps", type=up_to(10**12), help="truncate episodes at this length")
        add("--total-steps", type=positive_count, help="train to this step, over all environments")
        add("--preset", choices=list(presets), help="a table of defaults; explicit flags win")
        add("--seed", type=count, default=1, help="seeds every random stream")
        add("--env-kwargs", type=json_object, metavar="JSON", help="arguments for gym.make")
        # For a run that starts from a trained agent: the step at which its schedules start, and
        # the updates over which its learning rate ramps up.
        self.set_defaults(schedule_start=0, lr_ramp=0)
        self.set_defaults(**OF_A_RELEASE)

    def group(self, title: str, only_if: Condition | None = None) -> Callable[..., Any]:
        """`add_argument` for a heading of --help. Its flags are refused unless `only_if` holds."""
        known = (group for group in self._action_groups if group.title == title)
        group = next(known, None) or self.add_argument_group(title)
        if only_if:
            self.conditions[group] = only_if
        return group.add_argument

    @property
    def defaults(self) -> dict[str, Any]:
        flags = {action.dest: action.default for action in self._actions if action.dest != "help"}
        return flags | self._defaults

    def parse(self, argv: Sequence[str] | None) -> Settings:
        # argparse fills in a default only where the namespace lacks the name, so start with None.
        unset = argparse.Namespace(**dict.fromkeys(self.defaults))
        found, unknown = self.parse_known_args(argv, unset)
        if unknown:
            self.error(f"unknown argument {unknown[0]}{self.hint(unknown[0].split('=')[0])}")
        return self.merge({name: x for name, x in vars(found).items() if x is not None})

    def merge(self, typed: dict[str, Any], assigned: dict[str, Any] | None = None) -> Settings:
        """Each overrides the last: defaults, preset, saved settings, flags, a program's values."""
        given = typed | (assigned or {})
        chosen = self.saved(given) | given
        preset = self.preset_for(self.defaults | chosen)
        args = Settings(**self.defaults | self.presets[preset] | chosen | {"preset": preset})
        for name, default in self.defaults.items():
            if callable(default) and vars(args)[name] is default:
                setattr(args, name, default(args))
        if "env" in chosen:  # or else a program may yet bring a task of its own
            self.refuse_idle_flags(args, typed)
        args.typed, args.merged = given, dict(vars(args))
        return args

    def saved(self, given: dict[str, Any]) -> dict[str, Any]:
        """The settings of a checkpoint that the flags name. Only the harness has such flags."""
        return {}

    def preset_for(self, settings: dict[str, Any]) -> str:
        """Off Atari, "general" stands in for the default and for "fast", which are made for it."""
        name, task = settings["preset"], argparse.Namespace(**settings)
        if name in (None, "fast") and "general" in self.presets and off_atari(task):
            return "general"
        return str(name or next(iter(self.presets)))

    def refuse_idle_flags(self, args: argparse.Namespace, typed: dict[str, Any]) -> None:
        for group, holds in self.conditions.items():
            for action in group._group_actions:
                if action.dest in typed and not holds(args):
                    flag = action.option_strings[-1 if typed[action.dest] is False else 0]
                    self.error(f"{flag} has no effect here. It works only {group.title}")

    def hint(self, unknown: str) -> str:
        near = difflib.get_close_matches(unknown, self._option_string_actions, n=1)
        return f" (nearest: {near[0]})" if near else ""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help")

    def format_help(self) -> str:
        """Give each flag its default, and its value in each preset that has another."""
        for action in self._actions:
            values = {"default": action.default}
            values |= {name: preset.get(action.dest) for name, preset in self.presets.items()}
            hidden = None, argparse.SUPPRESS
            shown = [f"{k}: {x}" for k, x in values.items() if not (x in hidden or callable(x))]
            action.help = f"{action.help} ({'; '.join(shown)})" if shown else action.help
            if action.type and not action.metavar:
                action.metavar = "N"
        return super().format_help()
