"""Flow matching over any velocity function. Time 1 is noise and time 0 is data.

Axes: B samples, G noise samples, H horizon, A padded action size.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

type VelocityFn[Time] = Callable[[Tensor, Time], Tensor]  # from noisy actions and a time, in the actions' shape


def sample_timesteps(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Returns training times of `shape` from Beta(1.5, 1), scaled to [0.001, 1]."""
    return 0.001 + 0.999 * torch.rand(shape, generator=generator) ** (2 / 3)


def compute_flow_loss(predict_velocity: VelocityFn[Tensor], actions: Tensor, noise: Tensor, time: Tensor) -> Tensor:
    """Compares the predicted velocity with that of the straight path from `actions` to `noise`.

    Args:
        predict_velocity: Takes noisy actions (B, G, H, A) and `time`.
        actions: Normalized actions, (B, H, A).
        noise: Standard normal samples, (B, G, H, A).
        time: In (0, 1], (B, G).

    Returns:
        The mean squared error over A, (B, G, H).
    """
    velocity = noise - actions[:, None]
    noisy_actions = actions[:, None] + time[..., None, None] * velocity
    return (predict_velocity(noisy_actions, time) - velocity).square().mean(-1)


def get_euler_times(step_count: int, device: torch.device) -> Tensor:
    """Returns the time at the start of each Euler step, (step_count,), from 1 downward."""
    return 1 - torch.arange(step_count, device=device, dtype=torch.float32) / step_count


def integrate_flow[Time](predict_velocity: VelocityFn[Time], noise: Tensor, times: Sequence[Time]) -> Tensor:
    """Integrates from `noise` to actions of the same shape, with one Euler step for each of `times`.

    Args:
        predict_velocity: Takes the current actions and an element of `times`.
        noise: Standard normal samples.
        times: The values of `get_euler_times`, or the model's precomputed embeddings of them.
    """
    actions = noise
    for time in times:
        actions = actions.add(predict_velocity(actions, time), alpha=-1 / len(times))
    return actions
