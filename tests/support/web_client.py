"""Serves a session in this process or runs run_robot.py in another, and connects to the page."""

import asyncio
import re
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress

import aiohttp
import numpy as np

from dvla.robot.clock import get_clock
from dvla.ui.server import WebServer
from support.common import ROOT, wait_until
from support.simulated_clock import SimulatedClock

HEARTBEAT_INTERVAL_S = 0.2

_event_loop = asyncio.new_event_loop()
threading.Thread(target=_event_loop.run_forever, daemon=True).start()


def run_coroutine(coroutine):
    """Runs `coroutine` in the background event loop, and returns its result."""
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop).result(30)


@contextmanager
def serve_session(session):
    """Yields the page's link, and closes `session` afterwards."""
    server = WebServer(session)
    with closing(session):
        port = run_coroutine(server.open("127.0.0.1", 0))
        try:
            yield f"http://127.0.0.1:{port}/?token={server.token}"
        finally:
            run_coroutine(server.close())


def _read_link(process):
    for line in process.stdout:
        if match := re.match(r"Open (\S+)", line):
            return match[1]
    raise AssertionError(process.stderr.read())


@contextmanager
def launch_robot_script(*arguments):
    """Yields run_robot.py's process and link. If an emulator is running, the script uses its clock.

    Afterwards, the process has the attributes `output` and `errors`.
    """
    arguments = [*map(str, arguments), "--port", "0", "--no-browser"]
    clock = get_clock()
    if isinstance(clock, SimulatedClock):
        command = clock.get_command("run_robot", arguments)
    else:
        command = [sys.executable, ROOT / "run_robot.py", *arguments]
    process = subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        yield process, _read_link(process)
    finally:
        process.terminate()
        process.output, process.errors = process.communicate(timeout=60)


def to_screen_coordinates(page, coordinates):
    """Converts (x, y) from fractions of the base image to pixels of the Playwright `page`."""
    canvas = page.locator("#view")
    box = canvas.bounding_box()
    box_size = np.array([box["width"], box["height"]])
    image_size = np.array(canvas.evaluate("canvas => [canvas.width, canvas.height]"))
    center = np.array([box["x"], box["y"]]) + box_size / 2
    scale = (box_size / image_size).min()
    return (center + (np.array(coordinates) - 0.5) * image_size * scale).tolist()


def get_enabled_buttons(state):
    return {button["name"] for button in state["buttons"] if button["is_enabled"]}


def get_field_values(state):
    return {field["name"]: field["value"] for field in state["fields"]}


def get_mask_statuses(state):
    return [(mask["role"], mask["status"]) for mask in state["masks"]]


class WebSocketClient:
    """Speaks page.js's protocol without a browser.

    Attributes:
        state: The latest value of each key that the server has sent.
        frame_count: The number of frames that it has acknowledged.
        is_responsive: Set it to False to stop the heartbeats and the acknowledgments.
        acknowledges_frames: Set it to False to stop only the acknowledgments.
    """

    def __init__(self, link, origin=None):
        self.state = {}
        self.frame_count = 0
        self.is_responsive = True
        self.acknowledges_frames = True
        run_coroutine(self._connect(link, origin or link.split("/?")[0]))
        self._clock = get_clock()
        self._clock.start_thread(self._run_heartbeat, "heartbeat")
        self.wait_for_state(lambda state: "frame" in state and "buttons" in state)

    @property
    def sequence_number(self):
        """The sequence number of the latest frame."""
        return self.state["frame"]["sequence_number"]

    def wait_for_state(self, condition, timeout_s=90):
        try:
            wait_until(lambda: condition(self.state), timeout_s)
        except AssertionError:
            summary = {key: self.state.get(key) for key in ("status", "validation_error", "buttons")}
            raise AssertionError(summary) from None

    def wait_for_message(self, text):
        self.wait_for_state(
            lambda state: text in f"{state['status']['text']} {state['validation_error']} {state['progress']}"
        )

    def send_message(self, message_type, **payload):
        run_coroutine(self.socket.send_json({"type": message_type, **payload}))

    def set_field(self, name, value):
        self.send_message("set_field", name=name, value=value)
        self.wait_for_state(lambda state: get_field_values(state).get(name) == value)

    def press_button(self, name):
        """Waits until the button `name` is enabled, and presses it."""
        self.wait_for_state(lambda state: name in get_enabled_buttons(state))
        run_coroutine(self._send_press(name))

    def send_click(self, role, coordinates, sequence_number=None):
        """Selects an object on the frame `sequence_number`, by default the latest."""
        if sequence_number is None:
            sequence_number = self.sequence_number
        self.send_message("click", sequence_number=sequence_number, role=role, tool="select", coordinates=coordinates)

    def click_object(self, role, coordinates):
        self.send_click(role, coordinates)
        self.wait_for_state(lambda state: (role, "ok") in get_mask_statuses(state))

    def start(self):
        self.press_button("start")
        self.wait_for_state(lambda state: state["is_running"])

    def stop(self):
        self.send_message("stop")
        self.wait_for_state(lambda state: not state["is_running"])

    def close(self):
        run_coroutine(self.socket.close())
        run_coroutine(self._http_session.close())

    async def _connect(self, link, origin):
        self._http_session = aiohttp.ClientSession()
        try:
            self.socket = await self._http_session.ws_connect(
                link.replace("/?", "/socket?"), origin=origin, autoping=False
            )
        except aiohttp.ClientError:
            await self._http_session.close()
            raise
        self._pong_event = asyncio.Event()
        self._receiver_task = asyncio.create_task(self._receive_messages())
        self._receiver_task.add_done_callback(lambda _: self._pong_event.set())

    async def _receive_messages(self):
        with suppress(ConnectionError):
            async for message in self.socket:
                if message.type == aiohttp.WSMsgType.PING:
                    await self.socket.pong(message.data)
                elif message.type == aiohttp.WSMsgType.PONG:
                    self._pong_event.set()
                elif message.type == aiohttp.WSMsgType.TEXT:
                    await self._apply_update(message.json())

    async def _apply_update(self, changes):
        self.state = self.state | changes
        if "frame" in changes and self.acknowledges_frames and self.is_responsive:
            self.frame_count += 1
            await self.socket.send_json({"type": "frame_drawn"})

    async def _send_press(self, name):
        """Disables the buttons, as page.js does, until the server sends their new state."""
        buttons = [button | {"is_enabled": False} for button in self.state["buttons"]]
        self.state = self.state | {"buttons": buttons}
        await self.socket.send_json({"type": "press_button", "name": name})

    async def _send_heartbeat(self):
        """Returns once the server has processed it, so that simulated time waits for a stalled server."""
        self._pong_event.clear()
        await self.socket.send_json({"type": "heartbeat"})
        await self.socket.ping()
        if not self._receiver_task.done():
            await self._pong_event.wait()

    def _run_heartbeat(self):
        with suppress(ConnectionError):
            while not self._receiver_task.done():
                if self.is_responsive:
                    run_coroutine(self._send_heartbeat())
                self._clock.sleep(HEARTBEAT_INTERVAL_S)
