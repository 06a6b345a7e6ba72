"""Lets the workers of an evaluation share one policy in the main process, which runs their requests in batches."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dvla.instruction import Instruction
from dvla.policy_protocol import PolicyMetadata, PolicyProtocol
from dvla.sim.evaluation.policy_errors import PolicyError, convert_policy_errors
from dvla.sim.worker_pool import RequestFn


class ActionRequest(NamedTuple):
    """The arguments of one call of `PolicyProtocol.act`."""

    images: Any
    state: Any
    instruction: Instruction | str
    robot_mask: Any
    noise: Any


@dataclass(frozen=True)
class PolicyProxy:
    """A worker's proxy for the policy in the main process. It has the members that `run_rollout` uses."""

    metadata: PolicyMetadata
    send_request: RequestFn

    def act(
        self, images: Any, state: Any, instruction: Instruction | str, *, robot_mask: Any = None, noise: Any = None
    ) -> np.ndarray:
        """Returns the shared policy's actions, (horizon, action_dim), or raises its PolicyError."""
        return np.asarray(self.send_request(ActionRequest(images, state, instruction, robot_mask, noise)))


def handle_requests(
    policy: PolicyProtocol, batch_size: int, requests: list[ActionRequest]
) -> list[np.ndarray | PolicyError]:
    """Returns the actions or the PolicyError of each request. A batch that raises is repeated one request at a time.

    Every batch is padded to `batch_size`, so that a GPU needs only one CUDA graph.
    """
    padded_requests = itertools.islice(itertools.cycle(requests), batch_size)
    images, states, instructions, robot_masks, noises = zip(*padded_requests, strict=True)
    try:
        with convert_policy_errors():
            actions = policy.act_batch(images, states, instructions, robot_mask=robot_masks, noise=noises)
    except PolicyError as error:
        if len(requests) == 1:
            return [error]
        return [handle_requests(policy, batch_size, [request])[0] for request in requests]
    return list(actions[: len(requests)])
