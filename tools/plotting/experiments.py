"""Decides for plot.py which runs are seeds of one experiment, and what to call it."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from common.envs import atari_game
from tools.plotting.logs import Log

# Runs that differ only in these are seeds of one experiment.
INCIDENTAL = {"seed", "env", "script", "run_dir", "resume", "versions", "device", "tensorboard"}
INCIDENTAL |= {"total_steps", "max_minutes", "target_return", "save_every", "save_freq"}
INCIDENTAL |= {"print_freq", "eval_every", "eval_episodes", "file", "format"}
INCIDENTAL |= {"parallel_envs", "deterministic", "code"}
Groups = dict[str, dict[str, list[Log]]]  # by task, then by label


def task_of(log: Log) -> str:
    """The task's name, the same for every spelling of one Atari game."""
    env = str(log.config["env"])
    if "make_env" in log.config:
        return str(log.config["make_env"])
    if game := atari_game(env):
        return game[0].title().replace("_", "") + " (sticky actions)" * bool(game[1])
    return env + " without velocity" * bool(log.config.get("hide_velocity"))


def name_of(log: Log) -> Path:
    """The run's folder, or its monitor file where that has a name of its own."""
    path = log.path.resolve()
    if path.is_dir() or path.name == "monitor.csv":
        return path if path.is_dir() else path.parent
    return path.with_name(re.sub(r"[._-]?(monitor)?\.\w+$", "", path.name) or path.name)


def shortest_tails(paths: Iterable[Path]) -> dict[Path, str]:
    """For each path, as few of its last parts as tell it from the others."""
    tails = {path: [path.parts[-n:] for n in range(1, len(path.parts))] for path in paths}
    counts = Counter(tail for own in tails.values() for tail in own)
    return {
        path: next(("/".join(tail) for tail in own if counts[tail] == 1), path.as_posix())
        for path, own in tails.items()
    }


def without_number(log: Log) -> Path:
    """a2c_1 and a2c_2, side by side, are seeds of a2c."""
    name = name_of(log)
    stem = re.sub(r"[-_ ]*(seed)?[-_ ]+\d+$", "", name.name)
    is_exponent = re.search(r"\de-\d+$", name.name, re.IGNORECASE)  # as in lr1e-3
    return name.with_name(stem) if stem and not is_exponent else name


def zoo_settings(log: Log) -> str:
    """A digest of the hyperparameters, where rl-baselines3-zoo has left them."""
    saved = b"".join(file.read_bytes() for file in sorted(name_of(log).glob("*/config.yml")))
    return hashlib.sha256(saved).hexdigest()[:6]


def foreign_labels(logs: list[Log]) -> dict[Path, str]:
    """Another library's run has only its path to go by."""
    facts = [(log.path, without_number(log), zoo_settings(log)) for log in logs]
    tails = shortest_tails(stem for _, stem, _ in facts)
    tunings = Counter(stem for stem, _ in {(stem, settings) for _, stem, settings in facts})
    return {
        path: f"{tails[stem]} config={settings}" if tunings[stem] > 1 else tails[stem]
        for path, stem, settings in facts
    }


def labels_among_kin(kin: list[Log], names_preset: bool) -> dict[Path, str]:
    """For runs of one script and preset: the script, and the settings that tell each apart."""
    configs, script, labels = [log.config for log in kin], kin[0].config["script"], {}
    names = {name for config in configs for name in config}
    varied = {k for k in names if any(config.get(k) != configs[0].get(k) for config in configs)}
    for path, config, _ in kin:
        ignored = INCIDENTAL - ({"total_steps"} if config.get("anneal_lr") else set())  # its slope
        codes = {other.get("code") for other in configs if other.get("file") == config.get("file")}
        ignored -= {"code"} if len(codes - {None}) > 1 else set()  # one file, edited between sweeps
        differing = [k for k in config if k in varied and k not in ignored]
        differing = ["preset", *differing] if names_preset else differing
        name = Path(config.get("file", script)).stem  # an edited copy goes by its file's name
        labels[path] = " ".join([name, *(f"{k}={config[k]}" for k in differing)])
    return labels


def labels_of(logs: list[Log]) -> dict[Path, str]:
    """For the runs of one task."""
    labels = foreign_labels([log for log in logs if "script" not in log.config])
    families: dict[str, dict[Any, list[Log]]] = defaultdict(lambda: defaultdict(list))
    for log in (log for log in logs if "script" in log.config):
        families[log.config["script"]][log.config.get("preset")].append(log)
    for presets in families.values():
        for kin in presets.values():
            labels |= labels_among_kin(kin, names_preset=len(presets) > 1)

    tails = shortest_tails(map(name_of, logs))
    seeds: dict[tuple[str, str], list[Log]] = defaultdict(list)
    for log in logs:
        alike = seeds[labels[log.path], beginning(log)]
        if any(repeats(log, other) for other in alike):
            labels[log.path] += f" ({tails[name_of(log)]})"
        else:
            alike.append(log)
    return labels


def beginning(log: Log) -> str:
    """What a run has in common with a copy of it."""
    if "script" in log.config:
        return str(log.config.get("seed", log.path))
    return str([log.episodes[name][:1] for name in "rt"])


def repeats(log: Log, other: Log) -> bool:
    """Whether, of two that begin alike, this is no new seed."""
    shared = min(len(log.episodes["t"]), len(other.episodes["t"]))
    is_copy = all(
        np.array_equal(log.episodes[k][:shared], other.episodes[k][:shared]) for k in "rt"
    )
    return is_copy or "script" in log.config


def group(logs: list[Log], labels: list[str] | None = None) -> Groups:
    """`labels` are the user's own, one a run. Runs that are given the same one are pooled."""
    tasks: dict[str, list[Log]] = defaultdict(list)
    for log in logs:
        tasks[task_of(log)].append(log)
    given = dict(zip([log.path for log in logs], labels or [], strict=False))
    groups: Groups = defaultdict(lambda: defaultdict(list))
    for task, runs in tasks.items():
        names = given or labels_of(runs)
        for log in runs:
            groups[task][names[log.path]].append(log)
    return groups
