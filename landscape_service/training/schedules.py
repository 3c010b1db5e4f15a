"""Learning rates, step by step. Steps count from 0."""

_FINAL_SHARE = 0.01


def curve_rate(rate: float, step: int, steps: int) -> float:
    """A rate that is constant for half of training, and then falls linearly to a hundredth."""
    decayed = max(0.0, 2 * (step + 1) / steps - 1)
    return rate * (1 - (1 - _FINAL_SHARE) * decayed)


def cyclical_rate(high: float, low: float, step: int, cycle: int) -> float:
    """A rate that goes from `high` to `low` in half a cycle, and back (Garipov et al. 2018)."""
    done = step % cycle + 1
    turn = lowest_step(cycle) + 1
    fallen = done / turn if done <= turn else (cycle - done) / (cycle - turn)
    return (1 - fallen) * high + fallen * low


def lowest_step(cycle: int) -> int:
    """The step within a cycle at which the cyclical rate is lowest."""
    return (cycle - 1) // 2
