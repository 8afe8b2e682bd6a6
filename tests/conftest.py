import functools
import multiprocessing
import os

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, one a core
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"

import pytest
import torch
from fake_atari import Catch, Scripted

from common import atari
from common.logger import Logger

pytest.register_assert_rewrite("helpers")
import helpers  # noqa: E402

DRAW = Logger.draw
multiprocessing.set_forkserver_preload(
    ["pytest", "torch._dynamo", "matplotlib.figure", "scipy.signal", "gymnasium", "ale_py", "cv2"]
)


def start_workers_by(monkeypatch, method):
    context = multiprocessing.get_context(method)
    monkeypatch.setattr(context, "set_forkserver_preload", lambda _: None)  # ours has more
    monkeypatch.setattr(torch.multiprocessing, "get_context", lambda _: context)


def use_emulator(monkeypatch, emulator):
    monkeypatch.setattr(atari, "AtariVectorEnv", emulator)
    brief = functools.partialmethod(atari.AtariBatch.mean_frame, steps=100)
    monkeypatch.setattr(atari.AtariBatch, "mean_frame", brief)


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quick_workers(request, monkeypatch):
    """Fork A3C's workers from a server that has imported torch, unless the test wants a spawn.

    Their arguments are still pickled and the script is still imported afresh, in a tenth the time.
    """
    if "spawn" not in request.keywords and "forkserver" in multiprocessing.get_all_start_methods():
        start_workers_by(monkeypatch, "forkserver")


@pytest.fixture(autouse=True)
def no_curve(monkeypatch):
    """Drawing takes as long as a short run. The `trained` runs, and real processes, do draw."""
    monkeypatch.setattr(Logger, "draw", lambda *_: None)


@pytest.fixture
def catch(monkeypatch):
    use_emulator(monkeypatch, Catch)


@pytest.fixture
def scripted(monkeypatch):
    use_emulator(monkeypatch, Scripted)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A short finished run of each script, made once. Copy it before changing it."""

    @functools.cache
    def folder(script):
        path = tmp_path_factory.mktemp(script) / "a run née ici"
        with pytest.MonkeyPatch.context() as monkeypatch:
            use_emulator(monkeypatch, Catch)
            monkeypatch.setattr(Logger, "draw", DRAW)
            helpers.train(script, path, "--seed", 0, "--eval-every", 40, "--save-every", 40)
        return path

    return folder
