"""The annotate page's session. test_web_ui.py also drives it in a browser."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
from support.fake_cell import (
    click_object,
    open_recording_session,
    press_button,
    record_episode,
)
from support.fake_tracker import BLUE, RED, make_color_tracker, make_frame
from support.lerobot_factory import write_dataset
from support.web_client import (
    get_field_values,
    get_mask_statuses,
)

from dvla import UserError
from dvla.data.dataset import Dataset
from dvla.data.schema import PromptSpec
from dvla.instruction import VI_PROMPT
from dvla.ui.annotation import AnnotationSession, open_annotation_directory, parse_tracks


@contextmanager
def open_annotation_session(dataset_directory, output_directory):
    dataset = Dataset(dataset_directory, output_directory.parent)
    with (
        open_annotation_directory(dataset, output_directory),
        closing(AnnotationSession(dataset, output_directory, make_color_tracker())) as session,
    ):
        yield session


def test_each_annotated_episode_shows_and_keeps_its_own_values(tmp_path):
    columns = {"observation.state": np.random.default_rng(0).random((6, 3)), "action": np.zeros((6, 2))}
    dataset_directory = write_dataset(tmp_path / "set", "v3.0", [2, 2, 2], columns, ["top"], draw=make_frame)
    later_values = {"vli": "pick up this", "vli_roles": "target", "vi_roles": "not used"}
    with open_annotation_session(dataset_directory, tmp_path / "masks") as session:
        initial_values = get_field_values(session.get_state())
        for values in ({}, later_values):
            click_object(session, "target", RED)
            press_button(session, "propagate")
            for name, value in values.items():
                session.set_field(name, value)
            press_button(session, "save")
        assert get_field_values(session.get_state())["vli"] == ""
        press_button(session, "copy")
        assert get_field_values(session.get_state()).items() >= later_values.items()
        session.set_field("episode", "0")
        assert get_field_values(session.get_state()) == initial_values
        session.set_field("li", "corrected")
        press_button(session, "save")
        session.set_field("episode", "1")
        assert get_field_values(session.get_state()).items() >= later_values.items()
    first, second, _ = Dataset(tmp_path / "masks", tmp_path).episodes
    assert first.get_annotation(0, 1).prompts_by_mode == {"li": [("corrected", ())], "vi": [(VI_PROMPT, ("target",))]}
    assert sorted(second.modes) == ["li", "vli"]


def test_annotate_loads_the_masks_and_prompts_of_a_recorded_dataset(tmp_path):
    with open_recording_session(tmp_path / "data") as session:
        click_object(session, "target", RED)
        click_object(session, "goal", BLUE)
        values = {"li": "go", "vli": "put the block on this", "vli_roles": "goal", "vi_roles": "target + goal"}
        for name, value in values.items():
            session.set_field(name, value)
        record_episode(session)
        build_episode = session.recorder.build_episode
        paraphrase = PromptSpec("onto this", ("goal",))
        session.recorder.build_episode = lambda modes, fault: build_episode(
            modes | {"vli": [*modes["vli"], paraphrase]}, fault
        )
        press_button(session, "keep")
    with open_annotation_session(tmp_path / "data", tmp_path / "masks") as session:
        assert get_field_values(session.get_state()).items() >= values.items()
        assert get_mask_statuses(session.get_state()) == [("target", "ok"), ("goal", "ok")]
        press_button(session, "save")
    (recorded,) = Dataset(tmp_path / "data", tmp_path).episodes
    (annotated,) = Dataset(tmp_path / "masks", tmp_path).episodes
    for frame_index in range(len(recorded)):
        expected = recorded.get_annotation(frame_index, 1)
        actual = annotated.get_annotation(frame_index, 1)
        assert actual.prompts_by_mode == expected.prompts_by_mode
        assert actual.masks == {role: text for role, text in expected.masks.items() if text}


def test_an_annotation_too_large_to_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("dvla.ui.annotation.MAX_JSON_BYTES", 300)
    columns = {"observation.state": np.zeros((2, 3)), "action": np.zeros((2, 2))}
    dataset_directory = write_dataset(tmp_path / "set", "v3.0", [2], columns, ["top"], draw=make_frame)
    with open_annotation_session(dataset_directory, tmp_path / "masks") as session:
        click_object(session, "target", RED)
        with pytest.raises(UserError, match="masks exceed"):
            press_button(session, "propagate")
    assert not list(tmp_path.glob("masks/annotations/*"))


def test_tracks_are_padded_where_a_frame_has_fewer_masks():
    tracks = parse_tracks({"target": ["1 3;2 2", "", "3 1"], "goal": ["", "", ""]}, encoded_empty_mask="4")
    assert [(track.role, track.encoded_masks) for track in tracks] == [
        ("target", ["1 3", "4", "3 1"]),
        ("target", ["2 2", "4", "4"]),
    ]
