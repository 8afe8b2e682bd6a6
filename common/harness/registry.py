"""Takes the ids that a program has registered to the processes that it starts."""

import contextlib
import pickle
import warnings

import gymnasium as gym
from gymnasium.vector.utils import CloudpickleWrapper

from common.harness.advice import users_imports


class Registered:
    """The ids that this process knows, which a fresh one may not. Any that cannot go is left."""

    def __init__(self, env_id: str) -> None:
        self.packed, self.names_module = {}, ":" in env_id
        for name, spec in gym.registry.items():
            if "ale_py" not in str(spec.entry_point):
                with contextlib.suppress(Exception):
                    self.packed[name] = CloudpickleWrapper(spec).__getstate__()  # type: ignore[arg-type]

    def register(self) -> None:
        # Importing the environment's module may register an id that came from here.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        specs = {}
        with users_imports() if self.names_module else contextlib.nullcontext():
            for name, data in self.packed.items():
                with contextlib.suppress(Exception):
                    specs[name] = pickle.loads(data)  # which imports the module of its class
        gym.registry.update(specs)
