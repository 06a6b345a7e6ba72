"""Reads the prompts and masks of each frame: from an annotation file, from dvla's columns, or from the task text."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from dvla.data import schema
from dvla.data.metadata import DatasetMetadata
from dvla.data.schema import PromptsByMode, PromptSpec
from dvla.data.tables import read_scalars
from dvla.errors import UserError
from dvla.instruction import MODES, ROLES
from dvla.preprocessing.tokenizer import MAX_CHARACTERS
from dvla.utils.file_io import read_json

type StoredPrompts = dict[str, list[Any]]  # `PromptsByMode` as JSON holds it: [prompt, roles] pairs by mode
type PromptGroup = tuple[str, tuple[PromptSpec, ...]]  # a mode, and the equivalent prompts of one task in it


class StoredAnnotation(NamedTuple):
    """One frame's prompts and masks. Its JSON serialization is an input of `Dataset.hash`, and must not change."""

    prompts: StoredPrompts
    masks: dict[str, str]  # run-length encoded, by role


def parse_prompts(stored_prompts: StoredPrompts) -> PromptsByMode:
    """Converts each [prompt, roles] pair to a `PromptSpec`."""
    prompts = {}
    for mode, pairs in stored_prompts.items():
        prompts[mode] = [PromptSpec(prompt, tuple(roles)) for prompt, roles in pairs]
    return prompts


def collect_prompt_groups(annotations: Iterable[StoredAnnotation], alternatives: list[str]) -> frozenset[PromptGroup]:
    """Validates the prompts of an episode, and returns the distinct groups.

    Args:
        annotations: One for each frame.
        alternatives: The cells of the alternatives column, each a JSON list.
    """
    all_prompts = [annotation.prompts for annotation in annotations]
    for text in alternatives:
        all_prompts += [alternative["modes"] for alternative in json.loads(text)]
    groups = set()
    for stored_prompts, _ in itertools.groupby(all_prompts):  # Consecutive frames usually have the same prompts.
        for mode, specs in parse_prompts(stored_prompts).items():
            is_valid = all(isinstance(spec.prompt, str) and set(spec.roles) <= set(ROLES) for spec in specs)
            if not (mode in MODES and specs and is_valid):
                raise UserError(f"its stored prompts for mode {mode!r:.20} are malformed: {stored_prompts[mode]!r:.80}")
            groups.add((mode, tuple(specs)))
    return frozenset(groups)


def _read_mask_columns(table: pa.Table) -> dict[str, list[str]]:
    """Returns the encoded masks of each frame, by role."""
    masks = {}
    for role in (*ROLES, "robot"):
        key = schema.MASK_COLUMN.format(role)
        if key in table.column_names:
            masks[role] = table[key].to_pylist()
    return masks


class AnnotationReader:
    """Reads the annotations of a dataset's episodes.

    Args:
        metadata: Of the LeRobot dataset.
        annotation_directory: The output of `run_robot.py annotate` for that dataset, or None.
    """

    def __init__(self, metadata: DatasetMetadata, annotation_directory: Path | None) -> None:
        self._tasks = {} if schema.MODES_COLUMN in metadata.features else metadata.tasks
        self._tasks_path = metadata.tasks_path
        self._annotation_directory = annotation_directory

    def read_annotations(self, episode_index: int, table: pa.Table, digest: str) -> list[StoredAnnotation]:
        """Returns an annotation for each row of `table`, or an empty list if a row has no task text.

        Raises UserError if the episode's annotation file was made for another `digest`.
        """
        masks = _read_mask_columns(table)
        if annotation_file := self._read_annotation_file(episode_index, digest):
            masks = annotation_file["masks"]
            frame_prompts = [annotation_file["modes"]] * len(table)
        elif schema.MODES_COLUMN in table.column_names:
            frame_prompts = [json.loads(text) for text in table[schema.MODES_COLUMN].to_pylist()]
        else:
            frame_prompts = self._read_task_prompts(table)
        annotations = []
        for frame_index, prompts in enumerate(frame_prompts):
            frame_masks = {role: encoded_masks[frame_index] for role, encoded_masks in masks.items()}
            annotations.append(StoredAnnotation(prompts, frame_masks))
        return annotations

    def _read_annotation_file(self, episode_index: int, digest: str) -> dict[str, Any] | None:
        """Returns None if the file is absent or a draft."""
        if self._annotation_directory is None:
            return None
        path = self._annotation_directory / schema.ANNOTATION_PATH.format(episode_index)
        if not path.is_file():
            return None
        annotation_file = read_json(path)
        if annotation_file["digest"] != digest:
            raise UserError(f"it has changed since {path} was written; annotate it again")
        return annotation_file if annotation_file["done"] else None

    def _read_task_prompts(self, table: pa.Table) -> list[StoredPrompts]:
        """Returns each row's task as a language instruction, or an empty list if one is blank."""
        task_indices = read_scalars(table, "task_index").tolist()
        for task_index in set(task_indices):
            if task_index not in self._tasks:
                raise UserError(f"its task_index {task_index:g} is not in {self._tasks_path}")
            character_count = len(self._tasks[task_index])
            if character_count > MAX_CHARACTERS:
                raise UserError(f"its task has {character_count} characters; the limit is {MAX_CHARACTERS}")
        texts = [self._tasks[task_index] for task_index in task_indices]
        if not all(text.strip() for text in texts):
            return []
        return [{"li": [PromptSpec(text)]} for text in texts]
