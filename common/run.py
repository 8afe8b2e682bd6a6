"""One training run: its folder, its step, when it stops, and what it saves."""

import argparse
import contextlib
import errno
import importlib.util
import json
import math
import re
import shlex
import sys
import time
from collections import deque
from datetime import datetime
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, NamedTuple, Self

import filelock
import torch

from common.best import BestAgent
from common.checkpoint import load_checkpoint, load_replay, restore, save_checkpoint, save_replay
from common.cli import FREE, for_task
from common.envs import MAKE_ENV, Envs, MakeEnv, Report, atari_game
from common.evaluate import BasePolicy, own_random_streams, play_episodes
from common.logger import Logger, write_config
from common.networks import copy_of, source_file
from common.signals import StopFlag
from common.spaces import Spaces, check_spaces
from common.utils import Diverged, UsageError, say, seed_everything, seed_for

RECENT_EPISODES = 20
SECONDS_BETWEEN_REPORTS, SECONDS_BETWEEN_SAVES = 5, 50
RUN_FILES = "latest.pt best.pt replay.pt config.json monitor.csv progress.csv eval.csv".split()


class Run(contextlib.ExitStack):
    """A new Run only reads its folder. `start` writes it, and leaving the `with` block saves."""

    def __init__(self, args: argparse.Namespace, make_env: MakeEnv | None, parse_args: Any) -> None:
        super().__init__()
        self.args = args = for_task(args, MAKE_ENV if make_env else args.env, parse_args)
        self.make_env, self.stop = make_env, StopFlag()
        self.launched = self.saved_at = time.monotonic()
        settings = {name: x for name, x in vars(args).items() if name != "argv"}
        self.config = json.loads(json.dumps(settings, default=str))
        name = f"{args.script}-{args.env}-{args.seed}-{datetime.now():%Y%m%d-%H%M%S.%f}"[:-3]
        self.folder = Path(args.run_dir or "runs/" + re.sub(r"[^\w.-]+", "_", name)).absolute()
        if args.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UsageError("--tensorboard needs an extra: pip install tensorboard")
        saved = self.read_folder()
        self.source = saved or (args.init_from and load_checkpoint(args.init_from, args.script))
        self.step = self.previous_step = saved.get("step", 0)
        self.episodes, self.earlier_seconds = saved.get("episodes", 0), saved.get("seconds", 0)
        self.recent = deque(saved.get("recent_returns", []), maxlen=RECENT_EPISODES)
        same_target = saved.get("config", {}).get("target_return") == args.target_return
        self.on_target = (same_target and saved.get("on_target")) or self.meets_target()
        self.seed = seed_for(args.seed, "training", self.step)  # a resumed run plays new games
        if self.complete:
            say(f"{self.folder} is complete at step {self.step}. Raise --total-steps to extend it")

    def __enter__(self) -> Self:
        self.callback(torch.set_num_threads, torch.get_num_threads())
        seed_everything(self.seed)
        return self

    def read_folder(self) -> dict[str, Any]:
        """Its latest.pt, or nothing if the run starts afresh. Refuses to overwrite a run."""
        if not (self.args.resume and (self.folder / "latest.pt").exists()):
            if any((self.folder / name).exists() for name in RUN_FILES):
                mend = "It has no latest.pt, so" if self.args.resume else "Add --resume, or"
                raise UsageError(f"{self.folder} already holds a run. {mend} name another")
            return {}
        saved = load_checkpoint(self.folder / "latest.pt", self.args.script)
        if not saved["step"]:  # it failed at once, so any flag may be corrected
            return {}
        for name in sorted(saved["config"].keys() & self.config.keys() - FREE):
            if (then := saved["config"][name]) != self.config[name]:
                flag = f"--{name.replace('_', '-')} {then}"
                raise UsageError(f"{self.folder} was trained with {flag}, which cannot change")
        return saved

    def start(self, envs: Envs, agent: NamedTuple, replay: Any = None) -> None:
        """Each field of `agent` is saved. The first is the one that plays, and is the "model"."""
        (_, self.model), *others = agent._asdict().items()
        self.parts = {"model": self.model} | {k: x for k, x in others if x is not self.model}
        self.spaces, self.replay = envs.spaces, replay
        if self.source:
            self.load(self.source, envs)
        self.source = None
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
            if self.read_folder().get("step", 0) != self.step:  # one has only just ended
                raise filelock.Timeout(str(self.folder))
        except OSError as error:
            cause = "a live run is using it" if isinstance(error, filelock.Timeout) else error
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # some clusters have no locks
                raise UsageError(f"cannot use {self.folder}: {cause}") from error
        if self.step and replay is not None:
            load_replay(self.folder / "replay.pt", replay, [self.step, self.episodes])
        self.enter_context(self.stop.catching_signals())
        self.best = BestAgent(self.model, self.step, self.read_best())
        self.save_latest()  # first, so that a folder with any file in it can be resumed
        task = {"make_env": envs.name} if self.make_env else {}
        write_config(self.folder, self.config | task | {"file": source_file(self.model).name})
        self.logger = Logger(self.args, self.folder, self.step, self.seconds)
        say(f"{envs.description}; the {self.args.preset} preset")
        say(f"{f'resuming from step {self.step}' if self.step else 'training'} in {self.folder}")
        self.enter_context(self.logger.board or contextlib.nullcontext())
        self.push(self.finish)

    def load(self, source: dict[str, Any], envs: Envs) -> None:
        """A resume takes everything. --init-from takes the networks, and no optimiser."""
        check_spaces(Spaces(**source["spaces"]), self.spaces)
        for name, part in self.parts.items():
            if self.step or (isinstance(part, torch.nn.Module) and name in source):
                restore(part, source, name)
            elif type(part) is type(self.model):  # a target network, which best.pt does not have
                part.load_state_dict(source["model"])
        games = {game[0] for game in map(atari_game, [source["config"]["env"], envs.name]) if game}
        if self.spaces.atari and len(games) > 1:  # another game has another mean frame
            self.model.normalizer.start(envs, self.seed)

    def read_best(self) -> dict[str, Any]:
        """The agent to beat. One that cannot be compared with this run's is set aside."""
        path, model = self.folder / "best.pt", copy_of(self.model)
        with contextlib.suppress(UsageError, KeyError):  # damaged, or scored by an evaluation
            if self.step:
                restore(model, best := load_checkpoint(path, self.args.script))
                facts = {name: best[name] for name in ("step", "score", "training_episodes")}
                return facts | {"model": model, "noise": best.get("noise", 0.0)}
        if path.exists():
            say(f"warning: best.pt is now {path.replace(f'{path}.earlier').name}")
        return {}

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.launched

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

    def meets_target(self) -> bool:
        target, enough = self.args.target_return, len(self.recent) == RECENT_EPISODES
        return target is not None and enough and fmean(self.recent) >= target

    def passed(self, every: int) -> bool:
        """Whether the last report passed a multiple of `every`. Never, if that is 0."""
        return bool(every) and self.step // every > self.previous_step // every

    def log(self, **values: float) -> None:
        """The next row of progress.csv has each one's mean."""
        for name, value in values.items():
            if not math.isfinite(value):
                raise Diverged(f"NaN or infinity in {name}. --resume with a lower learning rate")
            self.logger.logged[name].append(float(value))

    def record(self, report: Report, report_every: int = 0) -> None:
        """Keep the books, and log and save when due. Reports go by the clock, or every N steps."""
        self.log(**report.losses)
        self.logger.bar.update(report.steps)
        self.previous_step, self.step = self.step, self.step + report.steps
        for score, length, _, info in report.episodes:
            row = {"r": score, "l": length, "t": self.seconds, "step": self.step}
            self.logger.monitor.append(row)
            self.log(**{f"info/{name}": value for name, value in info.items()})
            self.episodes += 1
            self.recent.append(score)
            self.on_target = self.on_target or self.meets_target()
        if report.episodes:
            self.best.see(self.step, [episode.score for episode in report.episodes])
        waited = self.seconds - self.logger.seconds >= SECONDS_BETWEEN_REPORTS
        if self.passed(report_every) if report_every else waited:
            self.logger.report(self.step, self.seconds, self.episodes, self.recent)
        overdue = time.monotonic() - self.saved_at >= SECONDS_BETWEEN_SAVES
        if self.passed(self.args.save_every) or (overdue and self.args.save_every):
            self.save()
            self.logger.draw(RECENT_EPISODES)

    def evaluate(self, policy_class: type[BasePolicy], build_envs: Any) -> None:
        seed, wanted = seed_for(self.args.seed, "validation"), self.args.eval_episodes
        policy = policy_class(copy_of(self.model), self.spaces, seed)
        with own_random_streams(seed):
            env = build_envs(self.args, self.make_env, training=False)
            with contextlib.closing(env):
                episodes = play_episodes(policy, env, wanted, seed, lambda *_: self.interrupted)
        if len(scores := [episode.score for episode in episodes]) == wanted:
            mean, std = fmean(scores), pstdev(scores)
            self.logger.evaluations.append({"step": self.step, "mean": mean, "std": std})
            self.logger.to_board(self.step, {"eval_mean": mean})
            say(f"step {self.step:,} | evaluation {mean:.4g} +- {std:.3g}")

    def write(self, name: str, parts: dict[str, Any], facts: dict[str, Any]) -> None:
        facts |= {"script": self.args.script, "config": self.config, "noise": self.best.noise}
        save_checkpoint(self.folder / name, parts, self.spaces, facts)

    def save_latest(self, name: str = "latest.pt") -> None:
        books = {"step": self.step, "seconds": self.seconds, "episodes": self.episodes}
        books |= {"recent_returns": list(self.recent), "on_target": self.on_target}
        self.write(name, self.parts, books)

    def save_best(self, agent: dict[str, Any]) -> None:
        self.write("best.pt", {"model": agent["model"]}, dict(agent))

    def save(self) -> int:
        """Returns the step of the agent in best.pt."""
        self.saved_at = time.monotonic()
        self.save_latest()
        self.save_best(best := self.best.choose(self.step, self.recent))
        return int(best["step"])

    def finish(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.logger.bar.close()
        if isinstance(error, Diverged):  # latest.pt stays as it was
            return self.save_best(self.best.peak) if self.best.peak else None
        if self.step:
            best_step = self.save()
            if self.replay is not None:
                save_replay(self.folder / "replay.pt", self.replay, [self.step, self.episodes])
            self.logger.report(self.step, self.seconds, self.episodes, self.recent)
            self.logger.draw(RECENT_EPISODES)
            say(f"saved in {self.folder}: step {self.step} as latest.pt, {best_step} as best.pt")
        if not (self.complete or self.make_env):
            words = [sys.executable, source_file(self.model), "--resume", "--run-dir"]
            words += [self.folder, *(["--env", self.args.env] if ":" in self.args.env else [])]
            say(f"resume with: {shlex.join(map(str, words))}")

    def __exit__(self, *details: Any) -> None:
        self.stop.may_break_in = False  # so that the last save is whole
        super().__exit__(*details)
