"""For old programs: what ddqn_atari.py called `learning_rate_at`."""


def halved_learning_rate_at(step: int, lr: float, halved_at: int) -> float:
    return lr / (1 + step / halved_at) if halved_at else lr
