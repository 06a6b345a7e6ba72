"""`Policy`: from camera images, a robot state and an instruction to a chunk of actions."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from dvla.checkpoints.checkpoint import Checkpoint
from dvla.checkpoints.loading import build_model, override_resize, read_checkpoint, resolve_dtype, restore_precision
from dvla.checkpoints.sources import find_checkpoint
from dvla.checkpoints.storage import save_checkpoint
from dvla.embodiment import Embodiment
from dvla.errors import UserError
from dvla.inference.export import export_policy, validate_export
from dvla.inference.runtime import prepare_for_inference
from dvla.instruction import Instruction
from dvla.model.config import ModelConfig
from dvla.policy_protocol import PolicyMetadata
from dvla.preprocessing.preprocessor import Preprocessor, ProcessedObservation
from dvla.preprocessing.validation import split_images, validate_array, validate_batch_size
from dvla.utils.device import resolve_device
from dvla.utils.sources import Source

logger = logging.getLogger(__name__)


class Policy:
    """A π0 that takes instructions as text, as text with masks, or as masks alone. Create one with `Policy.load`.

    Attributes:
        config: The network's sizes and its mask prompting method.
        embodiment: The robot's cameras, dimensions and normalization statistics.
        modes: The instruction modes that it was trained in, from "li", "vli" and "vi".
        roles: The mask roles that it was trained on.
        inputs: The preprocessing from observations to the network's inputs.
        model: The network.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        compile: bool | None = None,
        *,
        _defer_preparation: bool = False,
    ) -> None:
        """Builds a policy from a checkpoint in memory.

        Args:
            checkpoint: It is not modified. The policy shares each tensor that needs no move, cast or packing.
            device: The device to run on. The default is as in `load`.
            dtype: As in `load`.
            compile: As in `load`.
        """
        self.device = resolve_device(device)
        self.dtype = resolve_dtype(checkpoint.config, self.device, dtype)
        self.config = checkpoint.config
        self.embodiment = checkpoint.embodiment
        self.tokenizer = checkpoint.tokenizer
        self.modes = checkpoint.modes
        self.roles = checkpoint.roles
        self.suites = checkpoint.suites
        self.examples = checkpoint.examples
        self.fingerprint = checkpoint.fingerprint
        self.inputs = Preprocessor(self.config, self.embodiment, self.tokenizer)
        weights = {name: weight.detach() for name, weight in checkpoint.weights.items()}
        self.model = build_model(replace(checkpoint, weights=weights)).requires_grad_(False)
        self._read_float32_source: Callable[[], Checkpoint] | None = None  # set if `load` chose to round the weights
        if not _defer_preparation:
            self._prepare_model(compile)

    @classmethod
    def load(
        cls,
        source: Source,
        *,
        device: str | torch.device | Callable[[ModelConfig], str] | None = None,
        dtype: torch.dtype | None = None,
        tokenizer: Source | None = None,
        embodiment: str | Embodiment | None = None,
        horizon: int | None = None,
        delta_dims: Sequence[int] | None = None,
        resize: str | None = None,
        compile: bool | None = None,
    ) -> Self:
        """Loads a checkpoint of dvla, openpi, LeRobot or transformers.

        The arguments from `tokenizer` to `resize` supply what another tool's checkpoint does not record. If one is
        needed and absent, `load` or `act` raises a UserError that names it.

        Args:
            source: A directory, a bundled name ("small") or a Hugging Face Hub id.
            device: The device to run on, or a function that selects it from the checkpoint's configuration. The
                default is CUDA if it is available, and otherwise the CPU.
            dtype: torch.float32 or torch.bfloat16. The default is bfloat16 for a large model on hardware that
                supports it, and otherwise float32.
            tokenizer: The path of a SentencePiece file.
            embodiment: "libero", "ur5e" or an `Embodiment`.
            horizon: The number of actions in a chunk.
            delta_dims: The action dimensions that the network predicts relative to the state.
            resize: "lerobot-0.4" or "lerobot" (later releases), which pad non-square images differently.
            compile: False runs plain PyTorch, and True uses torch.compile. By default, on CUDA, each chunk replays
                as one graph, with torch.compile's kernels for a large model.

        Returns:
            A policy that is ready to act.

        Raises:
            UserError: The checkpoint is corrupt, or an argument contradicts it.
            OSError: `source` cannot be found or read.
        """
        if not callable(device):
            device = resolve_device(device)  # An unavailable device is reported before any download.

        def select_device(config: ModelConfig) -> torch.device:
            return resolve_device(device(config) if callable(device) else device)

        directory = find_checkpoint(source).absolute()
        tokenizer = None if tokenizer is None else Path(tokenizer).expanduser().absolute()
        read_source = partial(read_checkpoint, directory, tokenizer, embodiment, horizon, delta_dims=delta_dims)
        checkpoint = read_source(select_dtype=lambda config: resolve_dtype(config, select_device(config), dtype))
        if horizon not in (None, checkpoint.config.horizon):
            raise UserError(f"{source} was trained with a horizon of {checkpoint.config.horizon}; omit horizon=")
        if checkpoint.embodiment.inference_error:
            logger.warning(f"{source} cannot act: {checkpoint.embodiment.inference_error}")
        checkpoint = replace(checkpoint, config=override_resize(checkpoint.config, resize))

        policy = cls(checkpoint, select_device(checkpoint.config), dtype, _defer_preparation=True)
        del checkpoint  # Only the model holds the weights now, so each is freed as soon as it is moved or packed.
        policy._prepare_model(compile)
        if dtype is None and policy.dtype != torch.float32:
            policy._read_float32_source = read_source
        return policy

    @property
    def noise_shape(self) -> tuple[int, int]:
        """The shape of `act`'s `noise` argument: (horizon, padded action size)."""
        return self.config.horizon, self.config.pad_dim

    @property
    def metadata(self) -> PolicyMetadata:
        """What this policy takes and returns, and what it was trained on."""
        return PolicyMetadata(
            embodiment=self.embodiment,
            noise_shape=self.noise_shape,
            modes=self.modes,
            roles=self.roles,
            suites=self.suites,
            examples=self.examples,
            method=self.config.method,
            requires_robot_mask=self.config.prompting.requires_robot_mask,
            fingerprint=self.fingerprint,
        )

    def act(
        self,
        images: Mapping[str, Any],
        state: Any,
        instruction: Instruction | str,
        *,
        robot_mask: Any = None,
        noise: Any = None,
    ) -> np.ndarray:
        """Predicts the next actions for one observation. Every array may be a NumPy array or a torch tensor.

        Args:
            images: For each of `embodiment.cameras`, its upright view: uint8 RGB (H, W, 3) of any size.
            state: (state_dim,) in robot units.
            instruction: An `Instruction`, or text alone.
            robot_mask: The robot's pixels in the base image, (H, W). A vp-fade policy needs it along with any masks.
            noise: Standard normal samples of `noise_shape`, for a repeatable result. The default comes from torch's
                global generator.

        Returns:
            float32 (horizon, action_dim) in robot units.

        Raises:
            UserError: An argument is invalid, or the policy was not trained on this kind of instruction.
            FloatingPointError: The predicted actions are not finite.
        """
        noise = None if noise is None else [noise]
        return self.act_batch([images], [state], [instruction], robot_mask=[robot_mask], noise=noise)[0]

    @torch.inference_mode()
    def act_batch(
        self,
        images: Sequence[Mapping[str, Any]] | Mapping[str, Any],
        states: Any,
        instructions: Sequence[Instruction | str] | Instruction | str,
        *,
        robot_mask: Any = None,
        noise: Any = None,
    ) -> np.ndarray:
        """Predicts the next actions for B observations at once. `act` describes each entry, and the errors.

        Args:
            images: B mappings from camera to image, or one mapping from camera to B images.
            states: (B, state_dim) in robot units.
            instructions: B instructions, or one for all the observations.
            robot_mask: B masks, each of which may be None.
            noise: (B, *noise_shape).

        Returns:
            float32 (B, horizon, action_dim) in robot units.
        """
        self.embodiment.require_statistics()  # A base model has none, which matters more than any invalid argument.
        observations = self._preprocess_batch(images, states, instructions, robot_mask)
        inputs = self.inputs.collate(observations, self.device)
        noise = self._prepare_noise(noise, len(observations))
        normalized_actions = self.sample_fn(inputs, noise).cpu().numpy()
        states = np.stack([observation.state for observation in observations])
        actions = self.embodiment.decode_actions(normalized_actions, states).astype(np.float32)
        if not np.isfinite(actions).all():
            raise FloatingPointError("the policy's actions are not finite; check the state's units and the checkpoint")
        return actions

    def validate_prompt(self, prompt: str) -> None:
        """Raises UserError if `prompt` has more tokens than `config.max_tokens`, or cannot be tokenized."""
        self.inputs.tokens(prompt)

    def to_checkpoint(self) -> Checkpoint:
        """Returns the current weights and metadata. The weights are not copied, unless they are packed."""
        return Checkpoint(
            config=self.config,
            weights=self.model.state_dict(),
            tokenizer=self.tokenizer,
            embodiment=self.embodiment,
            modes=self.modes,
            roles=self.roles,
            suites=self.suites,
            examples=self.examples,
        )

    def save(self, directory: Source) -> None:
        """Writes a checkpoint that `load` reads with no other argument.

        The weights keep the precision of the source's files, unless `load` was given a `dtype`.

        Args:
            directory: It is created if necessary. An interrupted save leaves its earlier checkpoint intact.
        """
        checkpoint = self.to_checkpoint()
        if self._read_float32_source:
            checkpoint = replace(checkpoint, weights=restore_precision(checkpoint.weights, self._read_float32_source))
        save_checkpoint(Path(directory).expanduser(), checkpoint)

    def export(self, path: Source, image_shape: tuple[int, int] = (256, 256)) -> None:
        """Writes a small policy as one graph that runs without dvla. docs/embedding.md describes its inputs.

        Args:
            path: A .pt2 file for torch.export, or an .onnx file.
            image_shape: The height and width of every camera's images, in pixels.
        """
        path = Path(path).expanduser()
        validate_export(self.inputs, path, image_shape)
        float32_model = Policy(self.to_checkpoint(), "cpu", torch.float32).model
        export_policy(float32_model, self.inputs, path, image_shape)

    def _prepare_model(self, compile: bool | None) -> None:
        self.sample_fn = prepare_for_inference(self.model, self.device, self.dtype, compile)

    def _preprocess_batch(
        self, images: Any, states: Any, instructions: Any, robot_masks: Any
    ) -> list[ProcessedObservation]:
        """Expands `act_batch`'s arguments to one entry for each observation, and preprocesses each."""
        batch_size = len(states)
        if isinstance(images, Mapping):
            images = split_images(images, batch_size)
        if isinstance(instructions, Instruction | str):
            instructions = [instructions] * batch_size
        if robot_masks is None:
            robot_masks = [None] * batch_size
        validate_batch_size(images, batch_size, "images")
        validate_batch_size(instructions, batch_size, "instructions")
        validate_batch_size(robot_masks, batch_size, "robot_masks")
        entries = zip(images, states, map(self._parse_instruction, instructions), robot_masks, strict=True)
        with torch.autocast("cpu", enabled=False):  # A caller's autocast must not affect the resizing of masks.
            return [self.inputs.preprocess_observation(*entry) for entry in entries]

    def _parse_instruction(self, instruction: Instruction | str) -> Instruction:
        if not isinstance(instruction, Instruction):
            instruction = Instruction(instruction)
        if instruction.masks:  # Text alone is always allowed: it is also the masks-off control of the other modes.
            self.metadata.validate_mode(instruction.mode, list(instruction.masks))
        return instruction

    def _prepare_noise(self, noise: Any, batch_size: int) -> torch.Tensor:
        """Validates or samples the noise, (B, *noise_shape). The CPU samples it, so a seed works on every device."""
        if noise is None:
            noise = torch.randn(batch_size, *self.noise_shape)
        validate_batch_size(noise, batch_size, "noises")
        samples = [validate_array(sample, self.noise_shape, "noise") for sample in noise]
        return torch.from_numpy(np.stack(samples)).to(self.device)
