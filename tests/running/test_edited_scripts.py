"""Weights fit many networks. Only the one that they were trained in may use them."""

import shutil
from pathlib import Path

import pytest
from forked import python
from helpers import ROOT, SCRIPTS, contents, load, main, scores, tiny

from tools import bundle, export

OTHER_FUNCTIONS = {
    "ddqn_atari": ("value + advantage -", "value + 2 * advantage -"),
    "a2c_atari": (
        "self.trunk(self.normalizer(observation))",
        "self.trunk(self.normalizer(observation)).tanh()",
    ),
    "a3c_discrete": ("0.5 * memory", "0.4 * memory"),
    "a3c_continuous": ("norm, nn.ReLU()", "norm, nn.Tanh()"),
    "rdpg": ("nn.Linear(width, width), nn.ReLU()", "nn.Linear(width, width), nn.LeakyReLU(0.1)"),
}
RESUME = "--resume", "--run-dir", "run", "--total-steps", 128


def write_copy(script, old, new):
    text = (ROOT / f"{script}.py").read_text(encoding="utf-8")
    assert old in text
    Path("mine.py").write_text(text.replace(old, new), encoding="utf-8")


def train_copy(script, old, new):
    write_copy(script, old, new)
    env = ["--env", "CartPole-v1"] * (script in SCRIPTS[:3])
    python("mine.py", *tiny(script, *env, "--run-dir", "run"), path=[ROOT])


@pytest.mark.parametrize(
    ("script", "edit"),
    [*OTHER_FUNCTIONS.items(), ("a3c_continuous", ("args.hidden_size, args", "99, args"))],
)
def test_the_stock_script_refuses_an_edited_copys_agent_and_names_the_copy(script, edit, capsys):
    train_copy(script, *edit)
    before = contents("run")
    for flags in ["--eval", "run"], RESUME, ["--init-from", "run/latest.pt"]:
        assert main(script, *flags) == 2 and "mine.py" in capsys.readouterr().err
    assert export.main(["run", "-o", "agent.onnx"]) == 2 and "mine.py" in capsys.readouterr().err
    assert export.main(["run", "-o", "agent.pt"]) == 0 and main(script, "--eval", "agent.pt") == 2
    assert contents("run") == before and not Path("runs").exists()
    python("mine.py", "--eval", "agent.pt", path=[ROOT])


def test_an_edit_of_the_critic_alone_plays_but_does_not_resume(capsys):
    train_copy("rdpg", "dim=-1)).squeeze(-1)", "dim=-1)).squeeze(-1).tanh() / 2")
    assert scores("rdpg", "run", capsys)["episodes"] == 10
    assert main("rdpg", *RESUME) == 2 and "mine.py" in capsys.readouterr().err


def test_an_edit_that_computes_the_same_is_no_clash():
    train_copy("ddqn_atari", "value + advantage -", "advantage + value / 3 * 3 -")
    assert main("ddqn_atari", *RESUME) == 0 and load("run")["step"] == 128


def test_an_edited_bundles_agent_is_exported_by_that_file_or_its_script(capsys):
    write_copy("a3c_continuous", *OTHER_FUNCTIONS["a3c_continuous"])
    assert bundle.main(["mine.py", "-o", "whole.py"]) == 0
    python("whole.py", *tiny("a3c_continuous", "--run-dir", "run"))
    assert main("a3c_continuous", "--eval", "run") == 2 and "whole.py" in capsys.readouterr().err
    onnx = pytest.importorskip("onnx")
    for script in "whole.py", "mine.py":
        assert export.main(["run", "--script", script, "-o", "agent.onnx"]) == 0
        assert "Relu" not in {node.op_type for node in onnx.load("agent.onnx").graph.node}
        assert str(Path.cwd()).encode() not in Path("agent.onnx").read_bytes()
        shutil.move("agent.onnx", f"{script}.onnx")
