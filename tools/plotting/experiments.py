"""Decides for plot.py which runs are seeds of one experiment, and what to call it."""

import hashlib
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from common.ids import atari_game
from tools.plotting.logs import Log

# Runs that differ only in these are seeds of one experiment.
INCIDENTAL = {"seed", "env", "script", "run_dir", "resume", "versions", "device", "tensorboard"}
INCIDENTAL |= {"total_steps", "max_minutes", "target_return", "save_every", "save_freq"}
INCIDENTAL |= {"print_freq", "eval_every", "eval_episodes", "file", "format"}
INCIDENTAL |= {"parallel_envs", "deterministic"}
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


def shortest_tail(path: Path, others: list[Path]) -> str:
    """As few of the path's last parts as tell it from the others."""
    for length in range(1, len(path.parts)):
        if all(other == path or other.parts[-length:] != path.parts[-length:] for other in others):
            return "/".join(path.parts[-length:])
    return path.as_posix()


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


def foreign_label(log: Log, others: list[Log]) -> str:
    """Another library's run has only its path to go by."""
    foreign = [other for other in others if "script" not in other.config]
    label = shortest_tail(without_number(log), [without_number(other) for other in foreign])
    kin = [other for other in foreign if without_number(other) == without_number(log)]
    retuned = any(zoo_settings(other) != zoo_settings(log) for other in kin)
    return f"{label} config={zoo_settings(log)}" if retuned else label


def label_of(log: Log, others: list[Log]) -> str:
    """The script, and the settings that tell this run from that script's other runs."""
    config = log.config
    if "script" not in config:
        return foreign_label(log, others)
    kin = [other.config for other in others if other.config.get("script") == config["script"]]
    presets = {other.get("preset") for other in kin}
    kin = [other for other in kin if other.get("preset") == config.get("preset")]
    ignored = INCIDENTAL - ({"total_steps"} if config.get("anneal_lr") else set())  # sets its slope
    differing = [k for k in config if k not in ignored and any(o.get(k) != config[k] for o in kin)]
    differing = ["preset"] * (len(presets) > 1) + differing
    script = config["script"]
    if "code" in differing:  # an edited copy goes by its file's name, if that is enough
        same_code = [other for other in kin if other.get("code") == config["code"]]
        files = sorted(other.get("file", f"{script}.py") for other in same_code)
        file = f"{script}.py" if f"{script}.py" in files else files[0]
        script = file.removesuffix(".py")
        if all(
            other in same_code or other.get("file", f"{config['script']}.py") != file
            for other in kin
        ):
            differing.remove("code")
    return " ".join([script, *(f"{name}={config[name]}" for name in differing)])


def repeats(log: Log, other: Log) -> bool:
    """Whether this is no new seed: it has the other's, or began as a copy of it."""
    if "script" in log.config:
        return "seed" in log.config and log.config["seed"] == other.config.get("seed")
    shared = min(len(log.episodes["t"]), len(other.episodes["t"]))
    return all(np.array_equal(log.episodes[k][:shared], other.episodes[k][:shared]) for k in "rt")


def group(logs: list[Log], labels: list[str] | None = None) -> Groups:
    """`labels` are the user's own, one a run. Runs that are given the same one are pooled."""
    groups: Groups = defaultdict(lambda: defaultdict(list))
    for i, log in enumerate(logs):
        task = task_of(log)
        others = [other for other in logs if task_of(other) == task]
        label = labels[i] if labels else label_of(log, others)
        if not labels and any(repeats(log, other) for other in groups[task].get(label, [])):
            label += f" ({shortest_tail(name_of(log), [name_of(other) for other in others])})"
        groups[task][label].append(log)
    return groups
