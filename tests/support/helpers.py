"""Ways to run a script briefly and to read what it left."""

import csv
import importlib
import json
import re
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
FORMAT_1 = FIXTURES / "format-1"
ATARI = ["ddqn_atari", "a2c_atari"]
A3C = ["a3c_discrete", "a3c_continuous"]
GYM = [*A3C, "rdpg"]
SCRIPTS = ATARI + GYM
DISCRETE = SCRIPTS[:3]

# Settings under which each script makes its first update within some 30 steps.
TINY = {
    "ddqn_atari": "--env Pong --preset fast --num-envs 4 --warmup 16 --buffer-size 200 "
    "--batch-size 4 --train-every 8 --n-step 2",
    "a2c_atari": "--env Pong --preset fast --num-envs 4 --num-steps 2",
    "a3c_discrete": "--env CartPole-v1 --preset fast --processes 1 --num-envs 2 --num-steps 4",
    "a3c_continuous": "--env Pendulum-v1 --processes 1 --num-envs 2 --num-steps 4",
    "rdpg": "--env Pendulum-v1 --warmup 16 --batch-size 4 --train-every 8 --lstm-size 8",
}


def tiny(script, *flags):
    common = "--max-episode-steps 10 --total-steps 96 --eval-episodes 2"
    return [*TINY[script].split(), *common.split(), *map(str, flags)]


def toy(script, **kwargs):
    """Flags for the toy environment, with the kind of action that the script takes."""
    kwargs = {"actions": "discrete" if script in DISCRETE else "box", **kwargs}
    return ["--env", "toy_envs:Toy-v0", "--env-kwargs", json.dumps(kwargs)]


def main(script, *argv):
    return importlib.import_module(script).main([str(word) for word in argv])


def train(script, folder, *flags):
    assert main(script, *tiny(script, "--run-dir", folder, *flags)) == 0
    return load(folder)


def scores(script, checkpoint, capsys, *flags):
    capsys.readouterr()
    assert main(script, "--eval", checkpoint, *flags) == 0
    return json.loads(capsys.readouterr().out)


def load(folder, name="latest.pt"):
    return torch.load(Path(folder) / name, weights_only=True)


def probe(script, checkpoint):
    """What a saved agent does when it is shown noise."""
    rng, module = np.random.RandomState(0), importlib.import_module(script)
    policy = module.load_policy(checkpoint, **({"seed": 0} if script in SCRIPTS[:3] else {}))
    shape = torch.load(checkpoint, weights_only=True)["spaces"]["observation"]
    noise = (
        rng.randint(256, size=(20, *shape)).astype("B")
        if len(shape) == 3
        else rng.randn(20, *shape)
    )
    return np.ravel([policy.act(observation) for observation in noise]).tolist()


def rows(path):
    lines = [line for line in Path(path).read_text().splitlines() if not line.startswith("#")]
    return list(csv.DictReader(lines))


def column(path, name):
    return [float(row[name]) for row in rows(path) if row[name]]


def tensors(value, name=""):
    """Every tensor in a checkpoint, by its path."""
    if isinstance(value, dict):
        return {
            k: t for key, item in value.items() for k, t in tensors(item, f"{name}/{key}").items()
        }
    return {name: value} if isinstance(value, torch.Tensor) else {}


def same(first, second):
    first, second = tensors(first), tensors(second)
    assert first
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def example(using):
    """The one Python block in docs/reuse.md that has this word."""
    page = (ROOT / "docs" / "reuse.md").read_text(encoding="utf-8")
    (block,) = (block for block in re.findall(r"(?s)```python\n(.*?)```", page) if using in block)
    return block


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def settings(script, *flags):
    return importlib.import_module(script).parse_args([str(word) for word in flags])


def learned(before, after):
    """Whether a layer moved between two checkpoints. A normaliser moves even with no update."""
    layers = [name for name in before["model"] if "weight" in name]
    return not all(torch.equal(before["model"][name], after["model"][name]) for name in layers)


def logged_a_loss(folder):
    return any(
        cell for name, cell in rows(Path(folder, "progress.csv"))[-1].items() if "loss" in name
    )


def table_in(output):
    """The cells of each row of a Markdown table, less its headings."""
    lines = [line for line in output.splitlines() if line.startswith("| ")]
    return [line[2:-2].split(" | ") for line in lines[2:]]
