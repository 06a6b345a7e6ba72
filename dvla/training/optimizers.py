"""Creates the optimizers: AdamW, and optionally Muon for the transformer layers' matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor

from dvla.model.deictic_vla import DeicticVLA
from dvla.training.config import Hyperparameters

MUON_MOMENTUM = 0.95
MUON_WEIGHT_DECAY = 0.05
ADAMW_UPDATE_RMS = 0.2  # Muon scales its updates to this, so that both optimizers can use one learning rate.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5


def orthogonalize_matrix(x: Tensor) -> Tensor:
    """Returns the matrix `x` with all its singular values moved close to 1, by Newton-Schulz iteration."""
    if x.shape[0] > x.shape[1]:
        return orthogonalize_matrix(x.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.addmm(x, polynomial, x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with `match_rms_adamw`, but with a choice of dtype.

    torch's always computes in bfloat16, which is nine times slower on many CPUs.

    Args:
        matrices: Two-dimensional parameters.
        lr: The learning rate.
        dtype: The dtype of the orthogonalization.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Updates each matrix with its orthogonalized Nesterov momentum."""
        (group,) = self.param_groups
        learning_rate = group["lr"]
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(weight)
            momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - MUON_MOMENTUM)
            update = orthogonalize_matrix(weight.grad.lerp(momentum, MUON_MOMENTUM).to(self.dtype))
            weight.mul_(1 - learning_rate * MUON_WEIGHT_DECAY)
            weight.add_(update, alpha=-ADAMW_UPDATE_RMS * learning_rate * max(weight.shape) ** 0.5)


def _get_block_matrix_names(model: DeicticVLA) -> set[str]:
    """Returns the parameter names of the transformer layers' matrices, including those of LoRA adapters."""
    names: set[str] = set()
    for module_name, linear in model.get_block_linears().items():
        names.update(name for name, parameter in linear.named_parameters(prefix=module_name) if parameter.ndim == 2)
    return names


def create_optimizers(
    model: DeicticVLA, weights: dict[str, Tensor], hyperparameters: Hyperparameters, muon_dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    """Returns AdamW, followed by Muon if `hyperparameters` selects it.

    Args:
        model: The network that `weights` belong to.
        weights: The trainable parameters by name. Each goes to exactly one optimizer.
        hyperparameters: Supplies `optimizer` and `lr`.
        muon_dtype: The dtype of Muon's orthogonalization.
    """
    muon_names = _get_block_matrix_names(model) if hyperparameters.optimizer == "muon" else set()
    muon_weights = [weight for name, weight in weights.items() if name in muon_names]
    adamw_weights = [weight for name, weight in weights.items() if name not in muon_names]
    adamw = torch.optim.AdamW(
        adamw_weights, lr=hyperparameters.lr, betas=(0.9, 0.95), eps=1e-8, weight_decay=1e-10, fused=True
    )
    if not muon_weights:
        return [adamw]
    return [adamw, Muon(muon_weights, hyperparameters.lr, muon_dtype)]
