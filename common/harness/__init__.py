"""What makes a long run safe and pleasant. A script's lower half reaches all of it from here."""

from common.compat import old_script_names
from common.harness.checkpoint import load_checkpoint, restore
from common.harness.cli import Parser
from common.harness.evaluation import Playback, play_episodes
from common.harness.exits import run_command
from common.harness.init_from import learn_on
from common.harness.inputs import as_input
from common.harness.memory import replay_bytes
from common.harness.run import Run
from common.harness.task import env_maker
from common.harness.viewer import print_scores
from common.harness.workers import Parent, Workers, check_workers, report_to

__all__ = [
    "Parent",
    "Parser",
    "Playback",
    "Run",
    "Workers",
    "as_input",
    "check_workers",
    "env_maker",
    "learn_on",
    "load_checkpoint",
    "old_script_names",
    "play_episodes",
    "print_scores",
    "replay_bytes",
    "report_to",
    "restore",
    "run_command",
]
