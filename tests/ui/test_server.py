"""The web server's debouncing, limits and error handling, through a WebSocket client."""

import threading
from contextlib import closing

import pytest
from support.common import wait_until
from support.fake_cell import (
    ManualClock,
    open_recording_session,
    record_frames,
)
from support.fake_tracker import RED
from support.operation_page import get_mask_centers, serve_operation_page
from support.web_client import (
    WebSocketClient,
    get_enabled_buttons,
    run_coroutine,
    serve_session,
)

from dvla.ui.debounce import DEBOUNCE_S, Debouncer


@pytest.fixture
def server():
    with serve_operation_page() as server:
        yield server


@pytest.mark.parametrize("gap_s", [0, 0.03, 0.3, 1.2])
def test_a_burst_of_presses_counts_once(gap_s):
    clock = ManualClock()
    debouncer = Debouncer(clock)
    assert debouncer.begin_press("keep")
    clock.advance(60)
    assert not debouncer.begin_press("keep")
    debouncer.end_press()
    for name in ["start", "save", "undo", "keep"] * 20:
        clock.advance(gap_s)
        assert not debouncer.begin_press(name)
    clock.advance(DEBOUNCE_S)
    assert debouncer.begin_press("start")


def test_only_undo_can_repeat():
    debouncer = Debouncer(ManualClock())
    assert debouncer.begin_press("undo")
    debouncer.end_press()
    assert debouncer.begin_press("undo")
    debouncer.end_press()
    assert not debouncer.begin_press("start")


def test_server_rejects_start_after_keep_and_never_delays_stop(tmp_path, monkeypatch):
    clock = ManualClock()
    monkeypatch.setattr("dvla.ui.server.Debouncer", lambda _: Debouncer(clock))
    monkeypatch.setattr("dvla.ui.server.HEARTBEAT_TIMEOUT_S", 60)
    with (
        open_recording_session(tmp_path / "data") as session,
        serve_session(session) as link,
        closing(WebSocketClient(link)) as page,
    ):
        page.set_field("li", "wave")
        page.start()
        record_frames(session, 2)
        page.stop()
        page.set_field("li", "wave again")
        clock.advance(DEBOUNCE_S)
        page.press_button("keep")
        page.wait_for_message("1 episodes")
        for index, message_type in enumerate(["press_button", "debounce", "press_button", "press_button"]):
            page.set_field("li", f"barrier {index}")
            clock.advance(1)
            page.send_message(message_type, name="start")
        page.set_field("li", "wave")
        assert session.robot.engage_count == 1
        assert not get_enabled_buttons(page.state)
        clock.advance(DEBOUNCE_S)
        page.start()


@pytest.mark.parametrize("messages", [["x" * 9000], ['{"type": "heartbeat"}'] * 900, ["[]"], ["{"]])
def test_a_client_that_exceeds_the_limits_is_disconnected_and_the_robot_stops(server, messages):
    async def send_messages():
        for message in messages:
            await page.socket.send_str(message)

    with closing(WebSocketClient(server.link)) as page:
        page.set_field("text", "go")
        page.start()
        run_coroutine(send_messages())
        wait_until(lambda: page.socket.closed and not server.session.is_running, 5)


def test_a_click_applies_to_the_frame_that_the_user_saw(server):
    new_position = (0.42, 0.5)
    with closing(WebSocketClient(server.link)) as page:
        old_sequence_number = page.sequence_number
        server.robot.get_red_position = lambda frame_index: new_position
        page.wait_for_state(lambda _: page.sequence_number > old_sequence_number + 5)
        page.send_click("target", RED, old_sequence_number)
        wait_until(lambda: get_mask_centers(server.session) == {"target": new_position}, 5)


def test_a_bug_in_a_command_holds_the_robot_and_a_user_error_does_not(server, monkeypatch, caplog):
    with closing(WebSocketClient(server.link)) as page:
        page.set_field("text", "go")
        page.start()
        page.send_message("set_field", name="absent", value="")
        page.wait_for_message("is not on the page")
        assert server.session.is_running
        assert not caplog.records
        monkeypatch.setattr(server.session, "set_field", lambda name, value: int(value))
        page.send_message("set_field", name="text", value="go")
        page.wait_for_message("ValueError")
        assert not server.session.is_running
        assert server.robot.is_holding
        wait_until(lambda: "Traceback" in caplog.text, 5)


def test_stop_cancels_a_start_that_is_queued_behind_another_command(server, monkeypatch):
    is_released = threading.Event()
    with closing(WebSocketClient(server.link)) as page:
        page.set_field("text", "go")
        monkeypatch.setattr(server.session, "handle_click", lambda *_: is_released.wait(30))
        page.send_click("target", RED)
        page.press_button("start")
        stop_count = server.session.stop_count
        page.send_message("stop")
        wait_until(lambda: server.session.stop_count > stop_count, 30)
        is_released.set()
        page.set_field("text", "a later command")
        assert server.robot.engage_count == 0
