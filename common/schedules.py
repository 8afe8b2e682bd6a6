"""The shapes that a learning rate or an entropy bonus follows. Each is a factor from 0 to 1."""


def inverse_time_decay(step: int, halved_at: int) -> float:
    """A half at step `halved_at`, a third at twice that, and so on. With 0 it stays at 1."""
    return 1 / (1 + step / halved_at) if halved_at else 1.0


def linear_decay(step: int, over: int, floor: float = 0.0) -> float:
    """A straight line to 0 at step `over`, which stops at `floor`. With 0 it stays at 1."""
    return max(1 - step / over, floor) if over else 1.0


def ramp_up(updates: float, over: int) -> float:
    """Up in a straight line over the first updates, since a new optimiser's are its largest."""
    return min(max(updates + 1, 0) / over, 1) if over else 1.0
