"""The runs of a sweep, each checked against its script and its folder before any starts."""

import argparse
import contextlib
import itertools
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from common.checkpoint import load_checkpoint
from common.cli import FREE
from common.migrate import FORMAT
from common.utils import UsageError
from tools.loading.scripts import code_digest, load_script
from tools.plotting.logs import CODE_FILE

Parse = Callable[[list[str]], argparse.Namespace]
SWITCH = {"on": True, "true": True, "yes": True, "1": True}
SWITCH |= {"off": False, "false": False, "no": False, "0": False}
SECONDS_TO_SAVE = 60


class Job(NamedTuple):
    folder: Path
    label: str  # in the table and the plot
    flags: list[str]
    settings: argparse.Namespace
    script: Path
    code: str  # its digest, when the sweep was planned

    def saved(self) -> dict[str, Any]:
        """Its latest.pt, or nothing if it has made no step."""
        latest = self.folder / "latest.pt"
        checkpoint = load_checkpoint(latest) if latest.exists() else {"step": 0}
        return checkpoint if checkpoint["step"] else {}


def parses(parse: Parse, flags: list[str]) -> bool:
    with contextlib.suppress(ValueError):
        return bool(parse(flags))
    return False


def values_of(vary: str) -> list[str]:
    """Split at commas, save those within a JSON object."""
    values: list[str] = []
    for piece in vary.partition("=")[2].split(","):
        if values and values[-1].count("{") > values[-1].count("}"):
            values[-1] += f",{piece}"
        else:
            values.append(piece)
    return [value.strip() for value in values]


def choices_of(vary: str, parse: Parse) -> dict[str, list[str]]:
    """gamma=0.9,0.99 gives {"gamma=0.9": ["--gamma=0.9"], ...}."""
    name, values = vary.partition("=")[0].strip("- ").replace("_", "-"), values_of(vary)
    if not (name and all(values)) or len(set(values)) < len(values):
        raise UsageError(f"--vary {vary}: give a flag and different values, as in gamma=0.9,0.99")
    if name in ("seed", "run-dir", "resume", "eval", "help"):
        raise UsageError(f"--vary {vary}: --{name} cannot vary. See --seeds and --out")
    negated = parses(parse, [f"--no-{name}"])
    if not (negated or parses(parse, [f"--{name}"])):
        return {f"{name}={value}": [f"--{name}={value}"] for value in values}
    if not SWITCH.keys() >= set(map(str.lower, values)):
        raise UsageError(f"--vary {vary}: --{name} is on or off, as in {name}=on,off")
    on, off = [f"--{name}"], [f"--no-{name}"] if negated else []
    return {f"{name}={value}": on if SWITCH[value.lower()] else off for value in values}


def check_unchanged(job: Job, asked: argparse.Namespace) -> Job:
    """A resume keeps unnamed settings, and takes a new rate, length or code. A sweep must not."""
    if not (saved := job.saved()):
        return job
    record = job.folder / CODE_FILE
    recorded = json.loads(record.read_bytes()) if record.exists() else {}
    is_older = recorded.get("format") != FORMAT  # an earlier release had other code and defaults
    if not is_older and recorded["code"] != job.code:
        raise UsageError(f"{job.folder} ran with other code. Name another --out")
    then, now = saved["config"], vars(asked)
    free = FREE - {"total_steps", "target_return", "lr", "critic_lr", "actor_lr"} | {"seed"}
    differing = {name for name in now.keys() & then.keys() - free if now[name] != then[name]}
    typed = {name.replace("-", "_") for name in flag_names(job.flags)}
    for name in sorted(differing & typed if is_older else differing):
        what = f"{name} {then[name]}, not {now[name]}"
        raise UsageError(f"{job.folder} ran with {what}. Name another --out")
    return job._replace(label=f"{job.label} (earlier release)") if differing else job


def wait_until_free(folder: Path) -> None:
    """The runs of a sweep that was killed take a moment to save."""
    try:
        with filelock.FileLock(folder / ".lock", timeout=SECONDS_TO_SAVE):
            pass
    except filelock.Timeout:
        raise UsageError(f"a live run is using {folder}. Stop it, or name another --out") from None
    except OSError:
        pass  # some clusters' file systems have no locks


def flag_names(flags: list[str]) -> list[str]:
    return [re.sub(r"^--(no-)?|=.*", "", flag) for flag in flags if flag.startswith("--")]


def scripts_and_flags(command: list[str]) -> tuple[list[str], list[str]]:
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), command))
    if not names:
        raise UsageError("name a script after --, and then its flags")
    return names, command[len(names) :]


def plan(args: argparse.Namespace) -> list[Job]:
    """Every run, once its script has accepted its flags, its folder and its environment."""
    names, base = scripts_and_flags(args.command)
    jobs: list[Job] = []
    loaded = [load_script(name) for name in names]
    stems = [path.stem for path, _ in loaded]
    if len({path.resolve() for path, _ in loaded}) < len(loaded):
        raise UsageError("a script is named twice. Name each once")
    for name, (path, script) in zip(names, loaded, strict=True):
        if not {"parse_args", "build_envs", "build_agent", "load_policy"} <= script.keys():
            raise UsageError(f"{name} keeps no run folder. Use a script, a copy or a bundle")
        title = path.stem if stems.count(path.stem) == 1 else name.removesuffix(".py")
        # The baseline's folders are named as if it ran alone, so a variant can be added later.
        prefix = [f"variant={title}"] if jobs else []
        jobs += plan_for(args, path, script, base, [title] if names[1:] else [], prefix)
    if len({job.folder for job in jobs}) < len(jobs):
        raise UsageError("two values differ only in punctuation, and would share a folder")
    return jobs


def plan_for(
    args: argparse.Namespace,
    path: Path,
    script: dict[str, Any],
    base: list[str],
    title: list[str],
    prefix: list[str],
) -> list[Job]:
    """One script's runs. `title` starts their labels, and `prefix` their folders' names."""
    parse, jobs = script["parse_args"], []
    seen: dict[str, list[str]] = {}
    code = code_digest(path)
    if own := {flag.split("=")[0] for flag in base} & {"--seed", "--run-dir", "--eval"}:
        raise UsageError(f"leave {own.pop()} out of the script's flags: see --seeds and --out")
    axes = [choices_of(vary, parse) for vary in args.vary]
    varied = [next(iter(axis)).partition("=")[0] for axis in axes]
    for name in (name for name in varied if [*varied, *flag_names(base)].count(name) > 1):
        raise UsageError(f"--{name} is given twice. Put all its values in one --vary {name}=A,B")
    for chosen in itertools.product(*(axis.items() for axis in axes)):
        names, flags = [name for name, _ in chosen], [f for _, some in chosen for f in some]
        settings = parse([*base, *flags])
        if (twin := seen.setdefault(repr(vars(settings) | {"argv": None}), names)) is not names:
            raise UsageError(f"{' '.join(twin)} and {' '.join(names)} are the same run")
        with contextlib.redirect_stdout(sys.stderr), contextlib.chdir("."):
            envs = script["build_envs"](settings, training=False)
            with contextlib.closing(envs):
                script["build_agent"](settings, envs, 0)
        words = [*title, *(name for name in names if not name.startswith("env="))]
        label = " ".join(words) or path.stem
        for seed in dict.fromkeys(args.seeds):
            folder = args.out / re.sub(
                r"[^\w.=+-]+", "_", "_".join([*prefix, *names, f"seed={seed}"])
            )
            whole = [*base, *flags, "--seed", str(seed), "--resume", "--run-dir", str(folder)]
            if folder.exists():
                wait_until_free(folder)
            job = Job(folder, label, whole, parse(whole), path, code)
            jobs.append(check_unchanged(job, settings))
    return jobs
