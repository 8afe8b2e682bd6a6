"""Train every combination of some flags on several seeds, on this machine, and compare them.

python tools/sweep.py --seeds 1 2 3 --vary gamma=0.9,0.99 --out runs/gamma -- rdpg.py --warmup 500
python tools/sweep.py --vary env=Pong,Breakout --vary double=on,off --out runs/q -- ddqn_atari.py
python tools/sweep.py --seeds 1 2 3 4 5 --out runs/idea -- ddqn_atari.py mine.py --env CartPole-v1

The first script and the first values are the baseline. The same command again finishes what is
unfinished.
"""

import argparse
import contextlib
import csv
import itertools
import json
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from common.errors import UsageError  # noqa: E402
from common.flags import count, positive_count  # noqa: E402
from common.harness.checkpoint import write_atomically  # noqa: E402
from common.harness.cli import FREE_ON_RESUME  # noqa: E402
from common.harness.exits import exit_code, say  # noqa: E402
from common.harness.folder import checkpoint_to_resume, lock_folder, recorded_source, source_facts  # noqa: E402
from common.harness.signals import IN_A_SWEEP, StopFlag  # noqa: E402
from common.harness.task import Task  # noqa: E402
from common.harness.viewer import output_to_stderr  # noqa: E402
from common.machine import cpu_count  # noqa: E402
from common.settings import OF_A_RELEASE  # noqa: E402
from tools import plot  # noqa: E402
from tools.loading.scripts import load_script  # noqa: E402
from tools.plotting.logs import SCORE_FILE  # noqa: E402

Parse = Callable[[list[str]], argparse.Namespace]
SWITCH = {"on": True, "true": True, "yes": True, "1": True}
SWITCH |= {"off": False, "false": False, "no": False, "0": False}
PLAYED = ".played.json"  # what an evaluation prints, until it has ended well
SECONDS_TO_SAVE = 60
SECONDS_BETWEEN_LINES = 20  # of progress, where there is no terminal for a bar


class Job(NamedTuple):
    folder: Path
    label: str  # in the table and the plot
    flags: list[str]
    settings: argparse.Namespace
    script: Path


@contextlib.contextmanager
def cores_granted(share: int) -> Iterator[None]:
    """A script sizes its threads and its workers by these, under Slurm or not."""
    before = dict(os.environ)
    os.environ.update(SLURM_CPUS_PER_TASK=str(share), OMP_NUM_THREADS=str(share))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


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
    (names, base), jobs = scripts_and_flags(args.command), []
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


def is_finished(job: Job) -> bool:
    saved, settings = checkpoint_to_resume(job.folder, job.settings), job.settings
    on_target = (
        saved.get("on_target") and saved["config"]["target_return"] == settings.target_return
    )
    return bool(on_target or saved.get("step", 0) >= settings.total_steps)


def steps_of(job: Job) -> int:
    """As of the run's last report."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # none yet, or half a row
        *_, last = csv.DictReader((job.folder / "progress.csv").read_text("utf-8").splitlines())
        return min(int(last["step"]), job.settings.total_steps)
    return 0


def is_scored(job: Job) -> bool:
    """Whether its final evaluation is of the run as it now stands."""
    saved = checkpoint_to_resume(job.folder, job.settings)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads((job.folder / SCORE_FILE).read_bytes())["step"] == saved["step"])
    return False


def launch(job: Job, evaluates: bool) -> subprocess.Popen[bytes]:
    job.folder.mkdir(parents=True, exist_ok=True)
    search = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])  # a copy needs common/ too
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search), IN_A_SWEEP: "1"}
    flags, settings = job.flags, job.settings
    if evaluates:  # on episodes that neither trained the agent nor chose it
        flags = ["--eval", str(job.folder), "--eval-episodes", str(settings.eval_episodes)]
        flags += ["--env", settings.env, "--env-kwargs", json.dumps(settings.env_kwargs or {})]
    printed = job.folder / (PLAYED if evaluates else "output.txt")
    with (
        (job.folder / "output.txt").open("ab") as log,
        printed.open("wb" if evaluates else "ab") as out,
    ):
        command = [sys.executable, str(job.script), *flags]
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=out, stderr=log, env=environment
        )


def keep_score(job: Job) -> None:
    """What the evaluation printed, with how far the run had got."""
    saved = checkpoint_to_resume(job.folder, job.settings)
    *_, printed = (job.folder / PLAYED).read_text("utf-8", "replace").splitlines()
    stamp = {"step": saved.get("step", 0), "training_episodes": saved.get("episodes", 0)}
    write_atomically(job.folder / SCORE_FILE, json.dumps(json.loads(printed) | stamp).encode())
    (job.folder / PLAYED).unlink()


def run_all(jobs: list[Job], at_once: int) -> list[Job]:
    """Returns the runs that failed. After Ctrl-C it waits for each run to save, and raises."""
    stages = [(job, is_finished(job)) for job in jobs]  # and whether it is only to be evaluated
    waiting, failed = [(job, done) for job, done in stages if not (done and is_scored(job))], []
    say(f"{len(jobs)} runs, {len(jobs) - len(waiting)} of them finished; {at_once} at a time")
    codes = {path: code_of(path) for path in {job.script for job in jobs}}
    running: dict[subprocess.Popen[bytes], tuple[Job, bool]] = {}
    total, stop, told = sum(job.settings.total_steps for job in jobs), StopFlag(), time.monotonic()
    bar = tqdm(total=total, unit=" steps", unit_scale=True, disable=None, dynamic_ncols=True)
    with bar, stop.catching_signals():
        try:
            while (waiting or running) and not stop.signal:
                while waiting and len(running) < at_once:
                    job, evaluates = waiting.pop(0)
                    if code_of(job.script) != codes[job.script]:
                        raise UsageError(f"{job.script} or common/ was edited. Undo that to go on")
                    running[launch(job, evaluates)] = job, evaluates
                    say(f"{'evaluating' if evaluates else 'started'} {job.folder}")
                time.sleep(0.25)
                for process in [p for p in running if p.poll() is not None and not stop.signal]:
                    job, evaluated = running.pop(process)
                    if process.returncode:
                        failed.append(job)
                        say(f"FAILED {job.folder}")
                    elif evaluated:
                        keep_score(job)
                    else:
                        waiting.insert(0, (job, True))
                bar.update((steps := sum(map(steps_of, jobs))) - bar.n)
                if bar.disable and time.monotonic() > told + SECONDS_BETWEEN_LINES:
                    say(f"{steps:,} of {total:,} steps")
                    told = time.monotonic()
        finally:
            for process in running if sys.platform != "win32" else []:  # there it would kill
                process.terminate()
            for process in running:
                process.wait()
        if stop.signal:
            say("stopped, and every run is saved. The same command goes on from here")
    return failed


def sweep(args: argparse.Namespace) -> int:
    (names, _), cores = scripts_and_flags(args.command), cpu_count()
    runs = len(names) * len(set(args.seeds)) * math.prod(len(values_of(vary)) for vary in args.vary)
    share = max(cores // min(args.jobs or cores, runs), 1)
    with cores_granted(share):
        jobs = plan(args)
        workers = {job.settings.processes for job in jobs if "processes" in job.settings}
        widest = max([share, *workers])
        if workers == {1}:
            say("each run has one A3C worker. For more, give the script --processes")
        failed = run_all(jobs, args.jobs or max(cores // widest, 1))

    if done := [job for job in jobs if job not in failed]:
        folders, labels = [str(job.folder.absolute()) for job in done], [job.label for job in done]
        picture = args.out / "curves.png"
        if not plot.main([*folders, "--table", f"--out={picture}", "--label", *labels]):
            say(f"the plot is {picture}")
    for job in failed:
        lines = (job.folder / "output.txt").read_text("utf-8", "replace").splitlines()
        say(f"failed: {job.folder}, whose output.txt ends: {''.join(lines[-1:])}")
    return int(bool(failed))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--seeds", type=count, nargs="+", default=[1, 2, 3], metavar="N", help="default: 1 2 3")
    add("--vary", action="append", default=[], metavar="FLAG=A,B", help="on,off for a switch")
    add("--out", type=Path, required=True, metavar="DIR", help="for the run folders and the plot")
    add("--jobs", type=positive_count, metavar="N", help="runs at once; default: all that fit")
    add("command", nargs="+", metavar="SCRIPT", help="after --, the scripts and their flags")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        return sweep(args)
    except ValueError as error:  # a bundle has a UsageError of its own
        return exit_code(UsageError(error))
    except BaseException as error:
        return exit_code(error)


if __name__ == "__main__":
    sys.exit(main())
