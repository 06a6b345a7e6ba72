"""Limits on the integer flags of `eval_sim.py` and `train.py demos`."""

from dvla.errors import UserError

FLAG_RANGES = {
    "batch_size": (1, 256),
    "episodes": (1, 100_000),
    "every": (1, 50),  # An episode has about 130 steps.
    "horizon": (1, 1000),
    "seed": (0, 2**64 - 1),
    "shards": (1, 10_000),
    "video_every": (1, 1_000_000),
    "videos": (0, 1_000_000),
    "workers": (1, 512),
}


def validate_flag_ranges(flags: object) -> None:
    """Raises UserError if an attribute of `flags` is outside its inclusive range in FLAG_RANGES."""
    for name, (minimum, maximum) in FLAG_RANGES.items():
        value = getattr(flags, name, None)
        if value is not None and not minimum <= value <= maximum:
            flag = f"--{name.replace('_', '-')}"
            raise UserError(f"{flag} must be at least {minimum} and at most {maximum}; got {value}")
