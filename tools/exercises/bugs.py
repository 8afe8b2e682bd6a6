"""The exercise of finding a silent bug: which traps are planted, and the folder that hides one."""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tools.bundling.source import ROOT
from tools.exercises.questions import mistakes_in


class Bug(NamedTuple):
    trap: str  # its name in tests/checks/traps.py
    clue: str  # the first hint


RUNS = {  # `make test-bugs` checks that each bug shows in these
    "ddqn_atari": "--env Acrobot-v1 --total-steps 1e5",
    "a2c_atari": "--env CartPole-v1 --total-steps 3e5",
    "a3c_discrete": "--env CartPole-v1 --total-steps 2e5 --processes 1",
    "a3c_continuous": "--env Pendulum-v1 --total-steps 2e5 --processes 1",
    "rdpg": "--env Pendulum-v1 --total-steps 8000",
}
GREEDY = Bug(
    "the likeliest action is always taken, so nothing is explored",
    "A policy gradient compares what an action earned with what others did. Are others ever tried?",
)
SHORT_SIGHTED = Bug(
    "the last steps of a rollout do not bootstrap",
    "What can the agent know of a reward that comes after its rollout has ended?",
)
FROZEN_TARGET = Bug(
    "the online network moves towards the target",
    "Compare mean_q. A value can change only as its target does. What moves the targets?",
)
PILE_UP = Bug(
    "gradients pile up from one update to the next",
    "Compare the losses. What should one update know of the one before?",
)
BACKWARDS = Bug(
    "the advantage's sign is lost, so good actions become less likely",
    "The critic learns, and yet the return does not rise. Which way does the policy move?",
)
OFF_BY_ONE = Bug(
    "the critic values the previous action, not the one that was taken",
    "The critic fits its targets, and yet the actor learns nothing. What is the critic asked?",
)
BUGS = {
    "ddqn_atari": [PILE_UP, FROZEN_TARGET],
    "a2c_atari": [GREEDY, SHORT_SIGHTED],
    "a3c_discrete": [SHORT_SIGHTED, BACKWARDS],
    "a3c_continuous": [BACKWARDS, SHORT_SIGHTED],
    "rdpg": [FROZEN_TARGET, OFF_BY_ONE],
}
PAGE = """\
# Find the bug in {script}.py

`{script}.py` runs without an error, but one of its functions has a classic mistake.
`common/` is right, and you need not read it.

1. Train it, which takes under a minute.

   ```sh
   pip install pytest -r requirements.txt
   python {script}.py {flags}
   ```

2. Draw your newest run over that of the healthy script, whose logs are in `healthy/`.
   This writes `curves.png`.

   ```sh
   python check.py --plot
   ```

3. Ask what would make the curves differ in that way. Find the mistake, and mend it.
4. Check your work. Any right mend passes, and a failure does not say where the mistake is.

   ```sh
   python check.py
   ```

If you are stuck, `python check.py --hint 1` says what to think about. Hint 2 names the function,
and hint 3 the mistake. The folder `.check` holds the hints and the tests, so leave it closed.
"""


def planted(script: str, code: str, bug: Bug) -> tuple[str, str]:
    """The script with the bug in it, and the function where it is."""
    traps = runpy.run_path(str(ROOT / "tests" / "checks" / "traps.py"))["TRAPS"][f"{script}.py"]
    trap = next(trap for trap in traps if trap.name == bug.trap)
    functions = [function for name, function, _ in mistakes_in(script, code) if name == bug.trap]
    if not functions or code.count(trap.right) != 1:
        raise ValueError("this seed's bug does not fit your edited script. Try another seed")
    return code.replace(trap.right, trap.wrong), functions[0]


def logs_of_a_run(script: str, files: dict[str, str]) -> dict[str, str]:
    """monitor.csv and progress.csv, from the exercise's run in a folder of these files."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "common").mkdir()
        for name in (name for name in files if name.startswith((script, "common/"))):
            Path(folder, name).write_text(files[name], encoding="utf-8")
        command = [sys.executable, f"{script}.py", *RUNS[script].split(), "--run-dir", "run"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise ValueError(f"{script}.py does not train: {done.stderr.splitlines()[-1]}")
        logs = "monitor.csv", "progress.csv"
        return {name: Path(folder, "run", name).read_text("utf-8") for name in logs}


def with_a_bug(script: str, solved: dict[str, str], seed: int) -> dict[str, str]:
    """The folder's files, from those of the script's solved exercise."""
    bug, files = BUGS[script][seed % len(BUGS[script])], dict(solved)
    files[f"{script}.py"], function = planted(script, solved[f"{script}.py"], bug)
    print("training the healthy script, for its curves", file=sys.stderr)
    files |= {f"healthy/{name}": text for name, text in logs_of_a_run(script, solved).items()}
    for name in f"test_{script}.py", "conftest.py", "answers.json":
        files[f".check/{name}"] = files.pop(name)
    del files["pytest.ini"]
    hints = [bug.clue, f"It is in `{function}`.", f"The mistake: {bug.trap}."]
    return files | {
        ".check/hints.json": json.dumps(hints),
        "check.py": Path(__file__).with_name("student_check.py").read_text(encoding="utf-8"),
        "README.md": PAGE.format(script=script, flags=RUNS[script]),
    }
