"""One training run's bookkeeping: its step, when it stops, and what it saves."""

import argparse
import contextlib
import importlib.util
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from common.errors import RunError, UsageError
from common.harness.advice import MADE_BY_USER
from common.harness.cli import Parser, resume_command
from common.harness.exits import NotFiniteError, describe, say
from common.harness.folder import (
    Table,
    checkpoint_to_resume,
    lock_folder,
    monitor_preamble,
    new_folder_name,
    recorded_source,
    source_facts,
    write_config,
)
from common.harness.init_from import Origin
from common.harness.memory import check_fits, memory_bytes
from common.harness.policy import BasePolicy, play_episodes
from common.harness.progress import PROGRESS_COLUMNS, Progress, draw_curve
from common.harness.replay_file import load_replay, save_replay
from common.harness.saver import Saver
from common.harness.signals import StopFlag, stop_signals_call, stop_with_the_sweep
from common.harness.task import Task
from common.harness.verdict import verdict
from common.probe import OutputsOn
from common.settings import on_atari
from common.step import Envs, Episode, Report, seed_for, seed_global_generators

RECENT_EPISODES = 20
SECONDS_BETWEEN_REPORTS = 5
EVALUATION_SHARE = 0.09  # of a run's time, unless the user has chosen --eval-every


class Run(Task):
    """A new Run only looks at its folder. `start` writes it, and leaving the `with` block saves."""

    def __init__(
        self, parser: Parser, args: argparse.Namespace, make_env: object, outputs_on: OutputsOn
    ) -> None:
        self.parser, args = parser, parser.settled(args, own_env=bool(make_env))
        super().__init__(args, make_env)
        self.launched = time.monotonic()
        self.outputs_on, self.source = outputs_on, source_facts(outputs_on.__code__.co_filename)
        self.name = Path(args.run_dir) if args.run_dir else new_folder_name(args)  # for messages
        self.folder = self.name.absolute()  # the environment may change the working directory
        if args.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UsageError("--tensorboard needs an extra: pip install tensorboard")
        if (self.folder / ".lock").exists():
            lock_folder(self.folder).close()
        self.stop = StopFlag()
        self.warnings: list[str] = []  # shown once the run starts
        self.counters: dict[str, int] = {}  # reported as they stand, where `log` averages
        self.read_folder()
        from_a_file = args.init_from and not self.step
        self.origin = Origin(args, self.folder, outputs_on) if from_a_file else None
        self.evaluating_seconds = self.last_evaluation_seconds = 0.0
        self.update_size = "", 0, 0  # see check_update
        self.seed = seed_for(args.seed, "training", self.step)  # a resumed run plays new games
        if self.step >= args.total_steps:
            say(f"{self.name} finished at step {self.step}. A larger --total-steps extends it")
        elif self.on_target:
            say(f"{self.name} met --target-return. Raise it, or drop it and raise --total-steps")

    def __enter__(self) -> Self:
        super().__enter__()
        self.callback(torch.set_num_threads, torch.get_num_threads())
        seed_global_generators(self.seed)
        self.enter_context(stop_signals_call(self.stop.handle_at_once))  # until there is a folder
        stop_with_the_sweep()
        return self

    def on_silence(self, problem: str) -> None:
        if self.interrupted:  # by --max-minutes. A signal has its own way in
            self.stop.break_in(RunError(f"{problem}, and --max-minutes is up"))

    def read_folder(self) -> None:
        self.saved = checkpoint_to_resume(self.folder, self.args)
        self.step: int = self.saved.get("step", 0)
        self.previous_step = self.step
        self.episodes: int = self.saved.get("episodes", 0)
        self.earlier_seconds: float = self.saved.get("seconds", 0.0)
        self.recent = deque(self.saved.get("recent_returns", []), maxlen=RECENT_EPISODES)
        same_target = self.saved.get("config", {}).get("target_return") == self.args.target_return
        was_on_target = same_target and self.saved.get("on_target", False)  # it can slip back
        self.on_target: bool = was_on_target or self.meets_target()
        self.changes: list[str] = self.saved.get("changes", [])

    def record_changes(self) -> None:
        before = self.saved.get("config", {}) | (recorded_source(self.folder) if self.step else {})
        for name in sorted((self.parser.rates | {"code"}) & before.keys()):
            if before[name] != (now := (vars(self.args) | self.source).get(name, before[name])):
                self.changes.append(f"{name} {before[name]} to {now} at step {self.step}")
                self.warnings.append(f"changing {self.changes[-1]}")

    def check_update(self, sizes: list[str], samples: int, state_size: int = 0) -> None:
        """Refuse `sizes` that multiply up to an update of more `samples` than the RAM can hold."""
        flags = " ".join(f"--{name.replace('_', '-')} {vars(self.args)[name]}" for name in sizes)
        self.update_size = f"an update with {flags}", samples, state_size
        self.check_update_of(80 * 80 if on_atari(self.args) else 0)  # games are slow to load

    def check_update_of(self, observed: int) -> None:
        what, samples, state_size = self.update_size
        if not self.step:  # a run that has made progress has shown that its sizes work
            check_fits(what, samples * (3_000 + 12 * observed + 40 * state_size))  # a low estimate

    def check_replay(self, needed: int, first_update: int) -> None:
        """Refuse a replay memory that cannot fit, and warn of a run too short to use it."""
        size, (_, free) = "the replay memory", memory_bytes()
        check_fits(f"{size} of this --buffer-size", needed)
        if needed > free:
            self.warnings.append(
                f"{size} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free"
            )
        refilled = 0 if (self.folder / "replay.pt").exists() else self.step  # from this step
        if self.args.total_steps <= refilled + first_update:
            self.warnings.append(
                f"nothing will be learned: updates start after {first_update} steps have filled "
                f"the replay memory, and --total-steps is {self.args.total_steps}"
            )

    def start(self, envs: Envs, agent: NamedTuple, replay: Any = None) -> None:
        """Open the folder. Each field of `agent` is saved; the first, which acts, as "model"."""
        (_, model), *others = agent._asdict().items()
        parts = {"model": model} | {name: part for name, part in others if part is not model}
        spaces, self.model, self.replay = envs.spaces, model, replay
        self.check_update_of(math.prod(spaces.observation))
        self.saver = Saver(self.folder, self.args, spaces, parts, self.outputs_on)
        self.choice = self.saver.choice
        self.choice.trusts_evaluation = self.parser.asks_for_evaluation(self.args)
        self.enter_context(self.open(envs))

    def follow(self, reports: Iterable[Report], report_every: int = 0) -> Iterator[Report]:
        """Keep the books on each report and pass it on, until the run is to stop."""
        stops_itself = getattr(reports, "run", None) is self  # workers hand in their last rollouts
        reports = iter(reports if self.running else ())
        while (stops_itself or self.running) and (report := next(reports, None)):
            self.log(**report.losses)
            self.advance(report.steps, report.episodes)
            yield report
            self.report_and_save(report_every)
            self.maker.note_if_slow()

    @contextlib.contextmanager
    def open(self, envs: Envs) -> Iterator[None]:
        """Train within this."""
        notes = [] if self.step else [f"settings: the {self.args.preset} preset"]
        if self.origin:
            source, start = self.args.init_from, self.args.schedule_start
            notes = [f"starting from {source}, with schedules at step {start}", *self.origin.notes]
            self.origin = None
        with lock_folder(self.folder), self.stop.catching_signals():
            table, self.explained = self.start_files(), True
            say("\n".join([envs.description, *notes]))
            doing = f"resuming from step {self.step}" if self.step else "training"
            say(f"{doing} in {self.name}")
            for warning in self.warnings:
                say(f"warning: {warning}")
            self.progress = Progress(self.args, self.folder, table, self.step, self.seconds)
            try:
                with contextlib.closing(self.progress), self.stop.impatient():
                    yield
                    self.report()
            except NotFiniteError:
                self.saver.save_best()  # latest.pt stays as it was
                raise
            except BaseException:
                self.save_at_the_end(as_planned=False)
                raise
            else:
                self.save_at_the_end(as_planned=not self.stop.signal)

    def save_at_the_end(self, as_planned: bool) -> None:
        self.save_latest()
        if self.step:
            self.choice.finish(self.step, self.recent, self.model)
            self.saver.save_best()
        if self.step and self.replay is not None:
            save_replay(self.folder / "replay.pt", self.replay, [self.step, self.episodes])
        self.draw()
        if as_planned and self.step:
            copies = math.prod(vars(self.args).get(name, 1) for name in ("num_envs", "processes"))
            say(verdict(self.folder, self.episodes, copies, self.saver.spaces))
        named = f"the best agent is {self.name / 'best.pt'}: {self.choice.best}"
        best = [named] if self.step else []
        resume = [] if self.complete else [f"resume with: {resume_command(self.args, self.name)}"]
        say(f"saved step {self.step} to {self.name / 'latest.pt'}")
        for line in resume + best if as_planned else best + resume:  # what is wanted next is last
            say(line)

    def start_files(self) -> Table:
        self.read_folder()  # again, now that no other process can change it
        if self.saved:
            self.saver.restore(self.saved)
            if self.replay is not None:
                load_replay(self.folder / "replay.pt", self.replay, [self.step, self.episodes])
        self.record_changes()
        self.saved = {}
        preamble = monitor_preamble(self.args.env)
        self.monitor = Table(
            self.folder / "monitor.csv", [*"rlt", "step"], self.step, preamble, self.episodes
        )
        self.evaluations = Table(self.folder / "eval.csv", ["step", "mean", "std"], self.step)
        table = Table(self.folder / "progress.csv", PROGRESS_COLUMNS, self.step)
        self.saver.read_best(afresh=not self.step, free=self.parser.free)
        self.save_latest()  # first, so that a folder with any file in it can be resumed
        facts = self.source | ({"changes": self.changes} if self.changes else {})
        if self.args.env == MADE_BY_USER and self.maker.made:
            facts |= self.maker.made[0].identity
        write_config(self.folder, self.args, **facts)
        for log in (self.monitor, self.evaluations, table):
            log.start()
        return table

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.launched

    @property
    def schedule_step(self) -> int:
        """Where schedules have got to: further on than `step` if the run had a head start."""
        return self.step + int(self.args.schedule_start)

    def meets_target(self) -> bool:
        if self.args.target_return is None or len(self.recent) < RECENT_EPISODES:
            return False
        return bool(sum(self.recent) / RECENT_EPISODES >= self.args.target_return)

    @property
    def complete(self) -> bool:
        return self.step >= self.args.total_steps or self.on_target

    @property
    def interrupted(self) -> bool:
        minutes = (time.monotonic() - self.launched) / 60
        return bool(self.stop.signal) or minutes >= (self.args.max_minutes or math.inf)

    @property
    def running(self) -> bool:
        return not (self.complete or self.interrupted)

    def advance(self, steps: int, episodes: Sequence[Episode]) -> None:
        """Count steps that were taken, and the episodes that ended in them."""
        self.previous_step, self.step = self.step, self.step + steps
        for score, length, _, info in episodes:
            self.progress.log_info(info)
            self.monitor.append({"r": score, "l": length, "t": self.seconds, "step": self.step})
            self.recent.append(score)
            self.episodes += 1
            self.on_target = self.on_target or self.meets_target()
        if episodes:
            self.choice.see(self.step, [episode.score for episode in episodes], self.model)
            mean = sum(self.recent) / len(self.recent)
            self.progress.bar.set_postfix_str(f"return {mean:.4g}", refresh=False)
        self.progress.bar.update(steps)

    def passed(self, every: int) -> int:
        """How many multiples of `every` the last `advance` passed. Never any if `every` is 0."""
        return self.step // every - self.previous_step // every if every else 0

    def log(self, **values: float) -> None:
        """Note losses and the like for the next report. One that is not finite stops the run."""
        self.progress.log(values, self.step)

    def report(self) -> None:
        counters = {**self.counters, "episodes": self.episodes}
        self.progress.report(self.step, self.seconds, counters, list(self.recent))

    def report_and_save(self, report_every: int = 0) -> None:
        """Do whichever is due. Reports go by the clock, unless told their distance in steps."""
        waited = self.seconds - self.progress.seconds >= SECONDS_BETWEEN_REPORTS
        if self.passed(report_every) if report_every else waited:
            self.report()
        if self.passed(self.args.save_every):
            self.save_latest()
            self.saver.save_best()
            self.draw()

    def evaluate(self, policy: type[BasePolicy], model: nn.Module, env: Envs) -> None:
        """Play `model` and log its score. Keep it as best.pt if none was better."""
        began, wanted = time.monotonic(), self.args.eval_episodes
        allowed = EVALUATION_SHARE * (began - self.launched) - self.evaluating_seconds
        deadline = math.inf if self.choice.trusts_evaluation else began + allowed
        if began + self.last_evaluation_seconds > deadline:
            return
        seed = seed_for(self.args.seed, "validation")  # not --eval's, which so is a fair test
        player = policy(model, env.spaces, seed)
        episodes = play_episodes(
            player, env, wanted, seed, stop=lambda: self.interrupted or time.monotonic() > deadline
        )
        self.evaluating_seconds += (took := time.monotonic() - began)
        self.last_evaluation_seconds = took * wanted / len(episodes) if episodes else 2 * took
        if len(episodes) < wanted:
            return
        scores, cut = [episode.score for episode in episodes], sum(e.cut for e in episodes)
        mean, std = float(np.mean(scores)), float(np.std(scores))
        self.evaluations.append({"step": self.step, "mean": mean, "std": std})
        self.progress.plot(self.step, {"eval_mean": mean})
        line = f"step {self.step} | evaluation {mean:.4g} +- {std:.3g}"
        say(f"{line} | {cut} cut" if cut else line)
        self.choice.evaluated(self.step, mean, model)
        self.saver.save_best()

    def save_latest(self, name: str = "latest.pt") -> None:
        books = {"seconds": self.seconds, "episodes": self.episodes, "changes": self.changes}
        books |= {"recent_returns": list(self.recent), "on_target": self.on_target}
        self.saver.save(name, self.step, self.saver.parts, **books)

    def draw(self) -> None:
        try:
            draw_curve(self.folder, f"{self.args.script} on {self.args.env}", RECENT_EPISODES)
        except Exception as error:  # a picture is no reason to stop training
            say(f"warning: curve.png was not drawn from monitor.csv. {describe(error)}")
