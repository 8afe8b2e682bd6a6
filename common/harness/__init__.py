"""What makes a long run safe and pleasant. A script's lower half reaches all of it from here."""

from common.compat import old_script_names
from common.harness.checkpoint import load_checkpoint, restore
from common.harness.cli import Parser
from common.harness.evaluation import Playback, as_frames, play_episodes
from common.harness.exits import run_command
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
    "as_frames",
    "check_workers",
    "env_maker",
    "load_checkpoint",
    "old_script_names",
    "play_episodes",
    "print_scores",
    "report_to",
    "restore",
    "run_command",
]
