"""The runs of a sweep, each checked against its script and its folder before any starts."""

import argparse
import contextlib
import itertools
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UsageError
from common.harness.cli import FREE_ON_RESUME
from common.harness.folder import checkpoint_to_resume, lock_folder, recorded_source, source_facts
from common.harness.task import Task
from common.harness.viewer import output_to_stderr
from common.settings import OF_A_RELEASE
from tools.loading.scripts import load_script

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


def check_unchanged(job: Job, asked: argparse.Namespace, code: str | None) -> Job:
    """A resume keeps unnamed settings, and takes a new rate, length or code. A sweep must not."""
    saved = checkpoint_to_resume(job.folder, job.settings)
    free = FREE_ON_RESUME - {"total_steps", "target_return"} | {"seed", "save_freq", "print_freq"}
    free |= {"schedule_start", "critic_warmup"}  # --init-from derives them as the run starts
    if not saved:
        return job
    then, now = saved["config"], vars(asked) | {"code": code}
    if saved["trained_by"]:  # an earlier release had other code, and that is no edit
        then |= recorded_source(job.folder)
    differing = {name for name in now.keys() & then.keys() - free if now[name] != then[name]}
    # An earlier release had other defaults too, so only what was typed can clash with its run.
    is_older = not saved["trained_by"] or differing & OF_A_RELEASE.keys()
    for name in sorted(differing & {*asked.typed, "code"} if is_older else differing):
        what = "other code" if name == "code" else f"{name} {then[name]}, not {now[name]}"
        raise UsageError(f"{job.folder} ran with {what}. Name another --out")
    return job._replace(label=f"{job.label} (earlier release)") if differing else job


def wait_until_free(folder: Path) -> None:
    """The runs of a sweep that was killed take a moment to save."""
    for _ in range(SECONDS_TO_SAVE):
        with contextlib.suppress(UsageError):
            return lock_folder(folder).close()
        time.sleep(1)
    lock_folder(folder).close()


def code_of(path: Path) -> str | None:
    """The digest that a run of this script would record."""
    is_bundle = "\nfrom common." not in path.read_text("utf-8", "replace")
    return source_facts(str(path), with_core=not is_bundle).get("code")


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
            raise UsageError(
                f"{name} keeps no run folder. Use a script or a full bundle, not --bare"
            )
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
    code = code_of(path)
    if own := {flag.split("=")[0] for flag in base} & {"--seed", "--run-dir", "--eval"}:
        raise UsageError(f"leave {own.pop()} out of the script's flags: see --seeds and --out")
    axes = [choices_of(vary, parse) for vary in args.vary]
    varied = [next(iter(axis)).partition("=")[0] for axis in axes]
    fixed = [re.sub(r"^--(no-)?|=.*", "", flag) for flag in base if flag.startswith("--")]
    for name in (name for name in varied if [*varied, *fixed].count(name) > 1):
        raise UsageError(f"--{name} is given twice. Put all its values in one --vary {name}=A,B")
    for chosen in itertools.product(*(axis.items() for axis in axes)):
        names, flags = [name for name, _ in chosen], [f for _, some in chosen for f in some]
        settings = parse([*base, *flags])
        if (twin := seen.setdefault(repr(settings), names)) is not names:
            raise UsageError(f"{' '.join(twin)} and {' '.join(names)} are the same run")
        parse([*base, *flags, "--env", settings.env])  # now it can tell a flag that has no effect
        with output_to_stderr(), Task(settings) as task:
            envs = task.own(script["build_envs"](settings, task.make_env, training=False))
            script["build_agent"](settings, envs, 0)
        words = [*title, *(name for name in names if not name.startswith("env="))]
        label = " ".join(words) or path.stem
        for seed in dict.fromkeys(args.seeds):
            folder = args.out / re.sub(
                r"[^\w.=+-]+", "_", "_".join([*prefix, *names, f"seed={seed}"])
            )
            whole = [*base, *flags, "--seed", str(seed), "--resume", "--run-dir", str(folder)]
            if (folder / ".lock").exists():
                wait_until_free(folder)
            job = Job(folder, label, whole, parse(whole), path)
            jobs.append(check_unchanged(job, settings, code))
    return jobs
