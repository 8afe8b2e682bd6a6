"""The exercises. That every known mistake is named is in source_checks.py."""

import re
from pathlib import Path

import pytest
from forked import python
from helpers import ROOT, SCRIPTS, contents
from students import answer, files_of, hand_out, outcomes, run_pytest

from tools import exercise
from tools.exercises import bugs

OTHER_ANSWERS = {
    "ddqn_atari": """
def soft_update(target, source, tau):
    old, new = target.state_dict(), source.state_dict()
    target.load_state_dict({name: (1 - tau) * old[name] + tau * new[name] for name in old})

def double_q_target(reward, discount, chooser_q, target_q):
    return reward + discount * target_q[torch.arange(len(reward)), chooser_q.max(1).indices]

def n_step_return(rewards, steps, terminal, gamma):
    total = sum(gamma**k * rewards[:, k] for k in range(rewards.shape[1]))
    return total, (1 - terminal.float()) * torch.pow(gamma, steps.float())

def epsilon_at(step, warmup, initial, *falls):
    epsilon, elapsed = initial, step - warmup
    for level, steps in falls:
        epsilon += (level - epsilon) * (1 if elapsed >= steps else max(elapsed, 0) / max(steps, 1))
        elapsed -= steps
    return epsilon if step >= warmup else 1
""",
    "a2c_atari": """
def sample_action(logits, rng):
    sums = logits.detach().softmax(1).cumsum(1).numpy()
    return (rng.random((len(logits), 1)) > sums[:, :-1]).sum(1)

def n_step_returns(rewards, masks, cut_values, last_value, gamma):
    returns = [last_value]
    for reward, mask, cut in zip(rewards.flip(0), masks.flip(0), cut_values.flip(0)):
        returns.insert(0, reward + gamma * torch.where(mask.bool(), returns[0], cut))
    return torch.stack(returns[:-1])

def loss_terms(logits, values, actions, returns):
    policy = torch.distributions.Categorical(logits=logits)
    actor = (policy.log_prob(actions) * (values.detach() - returns)).mean()
    return actor, nn.functional.mse_loss(values, returns), policy.entropy().mean()
""",
    "a3c_discrete": """
def discounted_sums(terms, masks, discount):
    sums = terms.clone()
    for t in range(len(terms) - 2, -1, -1):
        sums[t] += discount * masks[t] * sums[t + 1]
    return sums

def returns_and_advantages(rewards, masks, cut_values, values, last_value, gamma, gae_lambda):
    following = masks * torch.vstack([values[1:], last_value]) + cut_values
    errors = rewards + gamma * following - values
    returns = values + discounted_sums(errors, masks, gamma)
    return returns, discounted_sums(errors, masks, gae_lambda * gamma)
""",
    "a3c_continuous": """
def gaussian_entropy(variance):
    return torch.distributions.Normal(0, variance.sqrt()).entropy()

def gaussian_log_density(action, mean, variance):
    return torch.distributions.Normal(mean, variance.sqrt()).log_prob(action)

def update(local, optimizer, loss, lr, max_norm):
    gradients = torch.autograd.grad(loss, list(local.parameters()))
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    optimizer.step([gradient * min(1, max_norm / norm) for gradient in gradients], lr)
""",
    "rdpg": """
def masked_mean(values, mask):
    return values[mask].mean()

def soft_update(target, source, tau):
    for old, new in zip(target.parameters(), source.parameters()):
        old.data.copy_(tau * new.data + (1 - tau) * old.data)

def ornstein_uhlenbeck(noise, theta, sigma, rng):
    return noise + theta * (0 - noise) + rng.normal(0, sigma, noise.shape)
""",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_blank_every_test_fails_and_solved_in_either_wording_they_pass(script):
    hand_out(script, solved=False)
    output = run_pytest(code=1)
    assert outcomes(output).keys() == {"failed"}
    to_do = re.findall(r"(?m)^still to do: write (\w+)", output)
    assert list(dict.fromkeys(to_do)) == list(exercise.EXERCISES[script])

    hand_out(script)
    assert outcomes(run_pytest(code=0)) == {"passed": outcomes(output)["failed"]}
    answer(script, OTHER_ANSWERS[script])
    run_pytest(code=0)

    page = Path("README.md").read_text(encoding="utf-8")
    equations = page.split("## The equations")[1].split("##")[0]
    assert all(f"`{name}`" in equations for name in exercise.EXERCISES[script])


def test_a_blank_keeps_its_signature_and_docstring_and_nothing_else_changes():
    solved = files_of("ddqn_atari", True)["ddqn_atari.py"]
    names = list(exercise.EXERCISES["ddqn_atari"])
    before, after = map(exercise.functions_in, (solved, exercise.blanked(solved, names)))
    text = exercise.ast.unparse
    assert {name for name in before if text(before[name]) != text(after[name])} == set(names)
    for name in names:
        assert text(after[name].args) == text(before[name].args)
        assert text(after[name].body[0]) == text(before[name].body[0])


def test_a_mistake_in_a_students_own_words_is_named_and_an_unknown_one_is_not():
    hand_out("ddqn_atari")
    wrong = "def double_q_target(r, d, chooser_q, target_q):\n    return r + d * {}"
    answer("ddqn_atari", wrong.format("target_q.amax(-1)"))
    output = run_pytest("-x", code=1)
    assert "known mistake: the target network also chose the action: this is plain DQN" in output
    assert "argmax" not in output + Path("answers.json").read_text()
    answer("ddqn_atari", wrong.format("target_q.mean(-1)"))
    output = run_pytest("-x", code=1)
    assert "known mistake" not in output and "wrong: the targets" in output
    assert "discount = [0.7, 0.4, 0]" in output and "right: [3.1, -4.4, 0.5]" in output


def test_a_students_work_is_never_overwritten(capsys):
    assert exercise.main(["a2c_atari.py", "-o", "homework"]) == 0
    assert "NotImplementedError" in Path("homework/a2c_atari.py").read_text(encoding="utf-8")
    Path("homework/a2c_atari.py").write_text("three hours of work")
    before = contents("homework")
    for out in "homework", "homework/a2c_atari.py":
        assert exercise.main(["a2c_atari.py", "-o", out, "--solved"]) == 2
        assert "new folder" in capsys.readouterr().err
    assert contents("homework") == before


def test_an_unknown_script_is_refused_with_the_choices(capsys):
    assert exercise.main(["ppo.py", "-o", "homework"]) == 2
    assert "rdpg" in capsys.readouterr().err and not Path("homework").exists()


def test_an_exercise_is_made_from_the_very_file_that_is_named(capsys):
    Path("mine").mkdir()
    text, copy = (ROOT / "a2c_atari.py").read_text("utf-8"), Path("mine/a2c_atari.py")
    assert exercise.main([str(copy), "-o", "homework"]) == 2
    copy.write_text(text.replace(" + cut_values[t])", ")"), "utf-8")
    assert exercise.main([str(copy), "-o", "homework"]) == 2
    assert "fails the exercise's tests" in capsys.readouterr().err and not Path("homework").exists()
    copy.write_text(text.replace("default=0.99,", "default=0.98765,"), "utf-8")
    assert exercise.main([str(copy), "-o", "homework"]) == 0
    assert "0.98765" in Path("homework/a2c_atari.py").read_text("utf-8")


def test_a_planted_bug_is_checked_and_hinted_at_and_any_right_mend_passes(monkeypatch):
    monkeypatch.setitem(bugs.RUNS, "a2c_atari", flags := "--env CartPole-v1 --total-steps 1024")
    assert exercise.main("a2c_atari.py -o . --bug 3".split()) == 0
    assert {path.name for path in Path("healthy").iterdir()} == {"monitor.csv", "progress.csv"}
    assert "Train first" in python("check.py", "--plot", code=1).err
    python("a2c_atari.py", *flags.split())
    python("check.py", "--plot")
    assert Path("curves.png").stat().st_size > 10_000

    told = python("check.py", code=1).err + Path("README.md").read_text("utf-8")
    told += python("check.py", "--hint", "1").out
    assert "Not yet" in told and "n_step_returns" not in told and "bootstrap" not in told
    assert "n_step_returns" in python("check.py", "--hint", "2").out
    assert "do not bootstrap" in python("check.py", "--hint", "3").out
    answer("a2c_atari", OTHER_ANSWERS["a2c_atari"])
    assert "Mended" in python("check.py").out
