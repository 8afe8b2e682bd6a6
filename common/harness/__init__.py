"""What makes a long run safe and pleasant. A script's lower half reaches all of it from here."""

from common.compat import old_script_names
from common.harness.checkpoint import load_checkpoint, restore
from common.harness.cli import Parser
from common.harness.evaluation import Playback, play_episodes
from common.harness.exits import run_command
from common.harness.run import Run
from common.harness.viewer import print_scores
from common.harness.workers import check_portable, start_workers

__all__ = [
    "Parser",
    "Playback",
    "Run",
    "check_portable",
    "load_checkpoint",
    "old_script_names",
    "play_episodes",
    "print_scores",
    "restore",
    "run_command",
    "start_workers",
]
