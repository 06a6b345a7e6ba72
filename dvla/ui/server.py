"""Serves a session's page over HTTP and a WebSocket.

The page can move a robot, so every client needs the token. One client controls, and any client can stop.

The server sends JSON objects with the changed keys of `Session.get_state`, "frame" and "control_status". A client sends
JSON objects whose "type" is "heartbeat", "stop", "frame_drawn", "take_control", "debounce" or one of `COMMAND_TYPES`.
"""

import asyncio
import base64
import hmac
import io
import json
import logging
import secrets
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
from aiohttp import WSCloseCode, WSMsgType, web
from PIL import Image

from dvla.errors import UserError
from dvla.robot.clock import get_clock
from dvla.robot.control.status import StatusKind, StatusMessage, is_bug, log_if_bug
from dvla.robot.protocol import Observation
from dvla.ui.debounce import Debouncer
from dvla.ui.session import Session

STATIC_DIRECTORY = Path(__file__).with_name("static")
COMMAND_TYPES = ("click", "set_field", "press_button")
MAX_MESSAGE_BYTES = 8192
MAX_MESSAGES_PER_S = 200
MAX_CLIENT_COUNT = 16
MAX_PENDING_COMMANDS = 64
HEARTBEAT_TIMEOUT_S = 1.0
MAX_CLICKED_FRAME_AGE_S = 3.0
REFRESH_INTERVAL_S = 1 / 30
SEND_INTERVAL_S = REFRESH_INTERVAL_S / 3
PING_INTERVAL_S = 20
CLOSE_TIMEOUT_S = 0.5
LARGE_IMAGE_HEIGHT_PX = 400
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

logger = logging.getLogger(__name__)


def encode_jpeg(image: np.ndarray) -> str:
    """Returns a (height, width, 3) uint8 `image` as a JPEG data URL."""
    quality = 90 if len(image) < LARGE_IMAGE_HEIGHT_PX else 75
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "jpeg", quality=quality)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


class DisplayedFrame(NamedTuple):
    """A frame that a click may refer to. `last_display_time` is the latest time at which it was the current one."""

    observation: Observation
    scene_version: int
    last_display_time: float


@dataclass(eq=False)
class ClientConnection:
    """One open page.

    Attributes:
        socket: Its WebSocket.
        last_message_time: In seconds on the server's clock.
        rate_limit_tokens: A token bucket from which each message takes one.
        is_drawing_frame: Whether it has yet to acknowledge the latest frame that it was sent.
        sent_view: The latest value that it was sent for each key.
    """

    socket: web.WebSocketResponse
    last_message_time: float
    rate_limit_tokens: float = MAX_MESSAGES_PER_S
    is_drawing_frame: bool = False
    sent_view: dict[str, Any] = field(default_factory=dict)

    def record_message(self, now: float) -> None:
        """Counts a message that arrived at `now` as a heartbeat, and against the rate limit."""
        refill = (now - self.last_message_time) * MAX_MESSAGES_PER_S
        self.rate_limit_tokens = min(self.rate_limit_tokens + refill, MAX_MESSAGES_PER_S) - 1
        self.last_message_time = now


class WebServer:
    """Connects pages to `session`. Commands run in order in one thread, and Stop never waits behind them.

    Attributes:
        token: The secret that each client must pass as the query parameter "token".
    """

    def __init__(self, session: Session) -> None:
        self.token = secrets.token_urlsafe(16)
        self._session = session
        self._clients: list[ClientConnection] = []
        self._controlling_client: ClientConnection | None = None
        self._displayed_frames: OrderedDict[int, DisplayedFrame] = OrderedDict()  # By sequence number, oldest first.
        self._view: dict[str, Any] = {}
        self._command_executor = ThreadPoolExecutor(1, "commands")
        self._pending_command_count = 0
        self._get_time = get_clock().get_time
        self._debouncer = Debouncer(self._get_time)
        application = web.Application()
        application.router.add_get("/", self._serve_page)
        application.router.add_get("/socket", self._serve_socket)
        application.router.add_get(r"/{name:page\.(css|js)}", self._serve_static_file)
        # An access log would contain the token.
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=CLOSE_TIMEOUT_S)

    async def open(self, host: str, port: int) -> int:
        """Listens on `host` and `port`, and returns the port. Port 0 selects a free one."""
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port).start()
        except (OSError, OverflowError, UnicodeError) as error:
            raise OSError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None
        self._watchdog_task = asyncio.create_task(self._run_watchdog())
        return int(self._runner.addresses[0][1])

    async def close(self) -> None:
        """Stops the session, disconnects the clients, and waits for the command in progress."""
        self._session.stop(StatusMessage())
        self._watchdog_task.cancel()
        await self._runner.cleanup()
        if self._debouncer.pending_count:
            logger.info("waiting for the current command to complete")
        self._command_executor.shutdown(cancel_futures=True)

    # HTTP

    def _authenticate(self, request: web.Request) -> None:
        token = request.query.get("token", "")
        if not hmac.compare_digest(token.encode(errors="replace"), self.token.encode()):
            raise web.HTTPForbidden(
                text="This link's token is wrong or out of date. Use the link that run_robot.py printed."
            )

    async def _serve_page(self, request: web.Request) -> web.FileResponse:
        self._authenticate(request)
        return web.FileResponse(STATIC_DIRECTORY / "index.html", headers=SECURITY_HEADERS)

    async def _serve_static_file(self, request: web.Request) -> web.FileResponse:
        return web.FileResponse(STATIC_DIRECTORY / request.match_info["name"], headers=SECURITY_HEADERS)

    async def _serve_socket(self, request: web.Request) -> web.WebSocketResponse:
        self._authenticate(request)
        origin = urlsplit(request.headers.get("Origin", ""))
        if origin.netloc.lower() != request.host.lower():
            raise web.HTTPForbidden(text="Only this server's own page may connect.")
        if len(self._clients) >= MAX_CLIENT_COUNT:
            raise web.HTTPServiceUnavailable(text=f"At most {MAX_CLIENT_COUNT} pages can be open.")
        socket = web.WebSocketResponse(
            max_msg_size=MAX_MESSAGE_BYTES, compress=False, heartbeat=PING_INTERVAL_S, timeout=CLOSE_TIMEOUT_S
        )
        client = ClientConnection(socket, self._get_time())
        await socket.prepare(request)
        self._clients.append(client)
        self._request_control(client)
        sender_task = asyncio.create_task(self._send_updates(client))
        try:
            async for message in socket:
                if message.type != WSMsgType.TEXT or not self._handle_message(client, message.data):
                    break
        finally:
            sender_task.cancel()
            self._clients.remove(client)
            if client is self._controlling_client:
                self._stop_on_disconnect()
                self._controlling_client = None
        await socket.close(code=WSCloseCode.POLICY_VIOLATION)
        return socket

    # The controlling client

    def _is_control_available(self) -> bool:
        client = self._controlling_client
        return client is None or self._get_time() - client.last_message_time > HEARTBEAT_TIMEOUT_S

    def _request_control(self, client: ClientConnection) -> None:
        if self._is_control_available():
            self._stop_on_disconnect()
            self._controlling_client = client

    def _stop_on_disconnect(self) -> None:
        if self._session.controls_robot:
            self._session.stop(StatusMessage("stopped: the controlling page went silent", StatusKind.FAULT))

    async def _run_watchdog(self) -> None:
        """Stops the robot whenever no client controls it, and keeps the view current."""
        while True:
            if self._is_control_available():
                self._stop_on_disconnect()
            self._update_view()
            await asyncio.sleep(REFRESH_INTERVAL_S)

    # Messages from the clients

    def _handle_message(self, client: ClientConnection, text: str) -> bool:
        """Returns False if `client` must be disconnected, for a malformed message or an exceeded limit."""
        client.record_message(self._get_time())
        try:
            message = json.loads(text)
            message_type = message["type"]
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        if message_type == "stop":
            self._session.stop(StatusMessage("stopped"))
        elif message_type == "frame_drawn":
            client.is_drawing_frame = False
        elif message_type == "take_control":
            self._request_control(client)
        elif message_type == "debounce" or message_type in COMMAND_TYPES:
            self._submit_command(client, message)
            if self._pending_command_count > MAX_PENDING_COMMANDS:
                return False
        return client.rate_limit_tokens > 0

    def _submit_command(self, client: ClientConnection, message: dict[str, Any]) -> None:
        """Queues a command of the controlling client. "debounce" reports a click that a press must not follow."""
        message_type = message["type"]
        if message_type in ("press_button", "debounce"):
            client.sent_view.pop("buttons", None)  # The page has disabled its buttons until it receives them again.
        if client is not self._controlling_client:
            return
        if message_type == "debounce":
            self._debouncer.restart_interval()
            return
        if message_type == "press_button" and not self._debouncer.begin_press(message.get("name")):
            return
        sequence_number = message.get("sequence_number")
        frame = self._displayed_frames.get(sequence_number) if type(sequence_number) is int else None
        # Read on arrival, so that a Stop that comes while the command is queued cancels a Start.
        stop_count = self._session.stop_count
        self._pending_command_count += 1
        event_loop = asyncio.get_running_loop()
        future = event_loop.run_in_executor(self._command_executor, self._execute_command, message, frame, stop_count)
        future.add_done_callback(lambda _: self._complete_command(message_type))

    def _execute_command(self, message: dict[str, Any], frame: DisplayedFrame | None, stop_count: int) -> None:
        """Runs in the command thread. An error is shown on the page, and a bug also holds the robot."""
        session = self._session
        session.requested_stop_count = stop_count
        try:
            if message["type"] == "set_field":
                session.set_field(str(message.get("name")), message.get("value"))
            elif message["type"] == "press_button":
                session.press_button(str(message.get("name")))
            else:
                self._execute_click(message, frame)
        except Exception as error:
            status = StatusMessage.from_error(error)
            if is_bug(error):
                session.stop(status)
            session.status = status
            log_if_bug(error)

    def _execute_click(self, message: dict[str, Any], frame: DisplayedFrame | None) -> None:
        session = self._session
        if frame is None or frame.scene_version != session.scene_version:
            raise UserError("the clicked frame is too old; click again")
        session.status = StatusMessage()
        session.handle_click(frame.observation, message.get("role"), message.get("tool"), message.get("coordinates"))

    def _complete_command(self, message_type: str) -> None:
        self._pending_command_count -= 1
        if message_type == "press_button":
            self._update_view()  # A view from during the command must not be sent with enabled buttons.
            self._debouncer.end_press()

    # Updates to the clients

    def _update_view(self) -> None:
        """Stops the robot if the session's state cannot be read."""
        if not self._clients:
            return
        try:
            self._update_frame()
            self._view |= self._session.get_state()
        except Exception as error:
            status = StatusMessage.from_error(error)
            self._session.stop(status)
            self._view["status"] = status._asdict()
            log_if_bug(error)

    def _update_frame(self) -> None:
        scene_version = self._session.scene_version  # Read first, so that an old frame never gets a new version.
        observation = self._session.get_observation()
        now = self._get_time()
        if self._view.get("frame", {}).get("sequence_number") != observation.number:
            images = [encode_jpeg(image) for image in observation.images.values()]
            self._view["frame"] = {"sequence_number": observation.number, "images": images}
        frames = self._displayed_frames
        frames[observation.number] = DisplayedFrame(observation, scene_version, now)
        frames.move_to_end(observation.number)
        while now - next(iter(frames.values())).last_display_time > MAX_CLICKED_FRAME_AGE_S:
            frames.popitem(last=False)

    def _get_control_status(self, client: ClientConnection) -> str:
        if client is self._controlling_client:
            return "controlling"
        return "available" if self._is_control_available() else "watching"

    def _get_client_view(self, client: ClientConnection) -> dict[str, Any]:
        """Adds the client's control status to the view, and disables the buttons that are debounced."""
        view: dict[str, Any] = {**self._view, "control_status": self._get_control_status(client)}
        if "buttons" in view:
            view["buttons"] = [
                button | {"is_enabled": button["is_enabled"] and self._debouncer.is_allowed(button["name"])}
                for button in view["buttons"]
            ]
        return view

    async def _send_updates(self, client: ClientConnection) -> None:
        """Sends the changed keys. A client gets a frame only once it has drawn the last, so it slows no other."""
        with suppress(ConnectionError):
            while True:
                view = self._get_client_view(client)
                sent_view = client.sent_view
                changes = {key: value for key, value in view.items() if key not in sent_view or sent_view[key] != value}
                if client.is_drawing_frame:
                    changes.pop("frame", None)
                if "frame" in changes:
                    client.is_drawing_frame = True
                if changes:
                    sent_view.update(changes)
                    await client.socket.send_json(changes)
                await asyncio.sleep(SEND_INTERVAL_S)
