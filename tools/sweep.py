"""Train every combination of some flags on several seeds, on this machine, and compare them.

python tools/sweep.py --vary gamma=0.9,0.99 --out runs/gamma -- rdpg.py --total-steps 1e4
python tools/sweep.py --vary env=Pong,Breakout --vary double=on,off --out runs/q -- ddqn_atari.py
python tools/sweep.py --out runs/idea -- ddqn_atari.py mine.py --env CartPole-v1

The first script and the first values are the baseline. The same command again finishes what is
unfinished.
"""

import argparse
import contextlib
import csv
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
from tqdm import tqdm

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from common.checkpoint import replacing  # noqa: E402
from common.cli import refuse, with_exit_code  # noqa: E402
from common.flags import count, size  # noqa: E402
from common.migrate import FORMAT  # noqa: E402
from common.signals import StopFlag  # noqa: E402
from common.utils import RunError, UsageError, cpu_count, say  # noqa: E402
from tools import plot  # noqa: E402
from tools.loading.scripts import code_digest  # noqa: E402
from tools.plotting.logs import CODE_FILE, SCORE_FILE  # noqa: E402
from tools.sweeping.plan import Job, plan, scripts_and_flags, values_of  # noqa: E402

LAUNCHER = ROOT / "tools" / "sweeping" / "launch.py"
PLAYED = ".played.json"  # what an evaluation prints, until it has ended well
SECONDS_BETWEEN_LINES = 20  # of progress, where there is no terminal for a bar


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


def is_finished(job: Job) -> bool:
    saved, settings = job.saved(), job.settings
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
    saved = job.saved()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads((job.folder / SCORE_FILE).read_bytes())["step"] == saved["step"])
    return False


def write_json(path: Path, contents: dict[str, object]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(contents))


def launch(job: Job, evaluates: bool, lock: str) -> subprocess.Popen[bytes]:
    """The run saves and stops as soon as `lock` is free."""
    if code_digest(job.script) != job.code:
        raise UsageError(f"{job.script} or common/ was edited. Undo that to go on")
    job.folder.mkdir(parents=True, exist_ok=True)
    if not job.saved():
        write_json(job.folder / CODE_FILE, {"code": job.code, "format": FORMAT})
    search = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])  # a copy needs common/ too
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search)}
    flags, settings = job.flags, job.settings
    if evaluates:  # on episodes that neither trained the agent nor chose it
        flags = ["--eval", str(job.folder), "--eval-episodes", str(settings.eval_episodes)]
        flags += ["--env", settings.env, "--env-kwargs", json.dumps(settings.env_kwargs or {})]
        flags += ["--device", settings.device] if "device" in settings else []
    printed = job.folder / (PLAYED if evaluates else "output.txt")
    with (
        (job.folder / "output.txt").open("ab") as log,
        printed.open("wb" if evaluates else "ab") as out,
    ):
        command = [sys.executable, str(LAUNCHER), lock, str(job.script), *flags]
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=out, stderr=log, env=environment
        )


def keep_score(job: Job) -> None:
    """What the evaluation printed, with how far the run had got."""
    saved = job.saved()
    lines = (job.folder / PLAYED).read_text("utf-8", "replace").splitlines()
    *_, printed = (line for line in lines if line.startswith('{"env"'))  # a simulator may print too
    stamp = {"step": saved.get("step", 0), "training_episodes": saved.get("episodes", 0)}
    write_json(job.folder / SCORE_FILE, json.loads(printed) | stamp)
    (job.folder / PLAYED).unlink()


def run_all(jobs: list[Job], at_once: int) -> list[Job]:
    """Returns the runs that failed. After Ctrl-C it waits for each run to save, and raises."""
    stages = [(job, is_finished(job)) for job in jobs]  # and whether it is only to be evaluated
    waiting, failed = [(job, done) for job, done in stages if not (done and is_scored(job))], []
    say(f"{len(jobs)} runs, {len(jobs) - len(waiting)} of them finished; {at_once} at a time")
    running: dict[subprocess.Popen[bytes], tuple[Job, bool]] = {}
    total, stop, told = sum(job.settings.total_steps for job in jobs), StopFlag(), time.monotonic()
    bar = tqdm(total=total, unit=" steps", unit_scale=True, disable=None, dynamic_ncols=True)
    stop.may_break_in = False  # a run may need long to save
    with bar, tempfile.TemporaryDirectory() as scratch, stop.catching_signals():
        lock = filelock.FileLock(Path(scratch, "sweep.lock"))
        lock.acquire()
        try:
            while (waiting or running) and not stop.signal:
                while waiting and len(running) < at_once:
                    job, evaluates = waiting.pop(0)
                    running[launch(job, evaluates, lock.lock_file)] = job, evaluates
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
            lock.release()
            for process in running:
                process.wait()
        if stop.signal:
            say("stopped, and every run is saved. The same command goes on from here")
    return failed


def sweep(args: argparse.Namespace) -> None:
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
    if failed:
        raise RunError(f"{len(failed)} of {len(jobs)} runs failed")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--seeds",
        type=count,
        nargs="+",
        default=[1, 2, 3, 4, 5],
        metavar="N",
        help="default: 1 to 5",
    )
    add("--vary", action="append", default=[], metavar="FLAG=A,B", help="on,off for a switch")
    add("--out", type=Path, required=True, metavar="DIR", help="for the run folders and the plot")
    add("--jobs", type=size, metavar="N", help="runs at once; default: all that fit")
    add("command", nargs="+", metavar="SCRIPT", help="after --, the scripts and their flags")
    parser.error = refuse  # type: ignore[method-assign]
    return parser


@with_exit_code
def main(argv: Sequence[str] | None = None) -> None:
    try:
        sweep(make_parser().parse_args(argv))
    except ValueError as error:  # a bundle has a UsageError of its own
        raise UsageError(error) from error


if __name__ == "__main__":
    sys.exit(main())
