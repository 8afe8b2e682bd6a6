"""The recurrent scripts on tasks that need a memory. It takes the flags of suite.py.

    python benchmarks/memory.py
    python benchmarks/memory.py --scripts a3c_discrete --tasks Cue30 RepeatFirst --seeds 1

POPGym (Morad et al. 2023) and the bodies need extras: pip install popgym "gymnasium[mujoco]"
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmarks import suite
from benchmarks.suite import Task, continuous


def cue(name: str, delay: int, reach: int, steps: tuple[float, float], **kwargs: Any) -> Any:
    """One task for the discrete script, and one for the continuous two. `reach` 0 adds no flag."""
    task = Task("tools.cue_task:Cue-v0", 0.9, continuous(*steps), 200, processes=1)
    task = task._replace(flags=f"--memory-steps {reach}" if reach else "")
    kwargs |= {"delay": delay, "noise": 2}
    discrete = task._replace(steps={"a3c_discrete": steps[0]}, kwargs=kwargs | {"discrete": True})
    return {name: discrete, f"{name}Box": task._replace(kwargs=kwargs)}


def popgym(name: str, goal: float, steps: Any = None) -> dict[str, Task]:
    steps = steps or {"a3c_discrete": 1e6}
    return {name: Task(f"popgym:popgym-{name}Easy-v0", goal, steps, processes=1)}


SHORT, LONG = (3e5, 2e4), (1e6, 6e4)  # steps for the A3Cs, and for RDPG
WITH_A2C = {"a3c_discrete": 1e6, "a2c_atari": 1e6}  # which has no memory
TASKS = {
    **cue("Cue30", 30, 0, SHORT),
    **cue("Cue30Uneven", 30, 0, SHORT, uneven=True),
    **cue("Cue30Image", 30, 0, SHORT, image=True),
    **cue("Cue100NoFlag", 100, 0, SHORT),
    **cue("Cue100", 100, 100, LONG),
    **cue("Cue300", 300, 300, LONG),
    **popgym("RepeatPrevious", 0.95),
    **popgym("PositionOnlyCartPole", 0.95),
    **popgym("RepeatFirst", 0.9),
    **popgym("CountRecall", -0.8, WITH_A2C),
    **popgym("MultiarmedBandit", 0.2, WITH_A2C),
    **popgym("PositionOnlyPendulum", 0.85, continuous(6e5, 2e4)),
    "BlindHopper": Task("Hopper-v5", 1500, continuous(0, 1.5e5), 10, flags="--hide-velocity"),
    "BlindCheetah": Task("HalfCheetah-v5", 4000, continuous(0, 1.5e5), 10, flags="--hide-velocity"),
}

if __name__ == "__main__":
    sys.exit(suite.main(tasks=TASKS, table="memory"))
