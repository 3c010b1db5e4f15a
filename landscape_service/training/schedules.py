"""Learning rates, step by step. Steps count from 0."""

_FINAL_SHARE = 0.01


def curve_rate(rate: float, step: int, steps: int) -> float:
    """Constant for the first half of training, then falling linearly to a hundredth."""
    decayed = max(0.0, 2 * (step + 1) / steps - 1)
    return rate * (1 - (1 - _FINAL_SHARE) * decayed)


def cyclical_rate(high: float, low: float, step: int, cycle: int) -> float:
    """From `high` to `low` over half a cycle, and back (Garipov et al. 2018)."""
    done, turn = step % cycle + 1, lowest_step(cycle) + 1
    fallen = done / turn if done <= turn else (cycle - done) / (cycle - turn)
    return (1 - fallen) * high + fallen * low


def lowest_step(cycle: int) -> int:
    return (cycle - 1) // 2
