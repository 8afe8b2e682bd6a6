"""A game of catch that stands in for ale-py's AtariVectorEnv."""

from types import SimpleNamespace

import numpy as np
from ale_py import Action

COLUMNS, FALL, BALLS, POINTS = 5, 3, 2, 5


class Catch:
    """A ball falls for three steps, and pays 5 if the paddle is under it. A game has two balls.

    The best score is 10, and random play averages 2. The paddle starts in the middle and needs up
    to two moves, so the first of them is learned only if value flows back in time.
    """

    def __init__(self, rom, num_envs, *, img_height, img_width, stack_num, **options):
        assert options["autoreset_mode"] == "SameStep"
        self.ale = SimpleNamespace(get_action_set=lambda: [Action.NOOP, Action.LEFT, Action.RIGHT])
        self.count = num_envs
        self.frames = np.zeros((num_envs, stack_num, img_height, img_width), np.uint8)

    def reset(self, seed=None, options=None):
        if not options:
            self.rng = np.random.default_rng(seed)
            self.time, self.ball, self.paddle = np.zeros((3, self.count), int)
        self.restart(options["reset_mask"] if options else np.ones(self.count, bool))
        return self.frames.copy(), {"lives": self.lives()}

    def serve(self, games):
        self.ball[games], self.paddle[games] = self.rng.integers(COLUMNS, size=games.sum()), 2

    def restart(self, games):
        self.time[games] = self.frames[games] = 0
        self.serve(games)
        self.draw(games)

    def draw(self, games):
        self.frames[games] = np.roll(self.frames[games], -1, axis=1)
        tall, wide = (side // 7 for side in self.frames.shape[2:])
        for i in np.flatnonzero(games):
            self.frames[i, -1] = 40
            for row, column in (self.time[i] % FALL + 1, self.ball[i] + 1), (5, self.paddle[i] + 1):
                self.frames[i, -1, row * tall :, column * wide :][:tall, :wide] = 120

    def send(self, action):
        self.action = action

    def recv(self):
        self.paddle = (self.paddle + np.array([0, -1, 1])[self.action]).clip(0, COLUMNS - 1)
        self.time += 1
        landed = self.time % FALL == 0
        reward = self.pay(landed).astype(np.int32)
        self.serve(landed)
        self.draw(np.ones(self.count, bool))
        over = self.time == FALL * BALLS
        self.restart(over)
        return self.frames.copy(), reward, over, np.zeros_like(over), {"lives": self.lives()}

    def lives(self):
        return np.zeros(self.count, int)

    def pay(self, landed):
        return POINTS * (landed & (self.ball == self.paddle))


class Scripted(Catch):
    """Pays 5 at every step. It starts with 3 lives, wins one at once and loses it at step 3."""

    def lives(self):
        return np.where(np.isin(self.time, [1, 2]), 4, 3)

    def pay(self, landed):
        return np.full(self.count, POINTS)
