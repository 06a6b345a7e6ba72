"""Runs the web server in the foreground: prints its link, opens a browser, and waits for a signal."""

import asyncio
import os
import signal
import socket
import tempfile
import webbrowser
from contextlib import closing, suppress
from html import escape
from pathlib import Path

import segno

from dvla.ui.config import LOOPBACK_ADDRESS, WebConfig
from dvla.ui.server import WebServer
from dvla.ui.session import Session

WILDCARD_ADDRESSES = ("0.0.0.0", "::")
SHUTDOWN_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve_page(session: Session, flags: WebConfig) -> None:
    """Serves `session` at `flags.host` and `flags.port` until Ctrl-C, SIGTERM or SIGHUP, and then closes it."""
    with closing(session):
        asyncio.run(_run_server(WebServer(session), flags))


def _format_link(host: str, port: int, token: str) -> str:
    if host in WILDCARD_ADDRESSES:
        host = socket.gethostname()
    if ":" in host:
        host = f"[{host}]"  # An IPv6 address.
    return f"http://{host}:{port}/?token={token}"


def _print_link(link: str, is_local: bool) -> None:
    with suppress(UnicodeError):  # The terminal's encoding may lack the QR code's block characters.
        segno.make(link).terminal(compact=True, border=2)
    warning = "Only this computer can reach it; see --host." if is_local else "The link is not encrypted."
    print(f"\nOpen {link}\nWhoever has this link can use the page. {warning} Ctrl-C ends it.", flush=True)


async def _run_server(server: WebServer, flags: WebConfig) -> None:
    host = flags.host or LOOPBACK_ADDRESS
    port = await server.open(host, flags.port)
    event_loop = asyncio.get_running_loop()
    shutdown_event = asyncio.Event()
    for signal_number in SHUTDOWN_SIGNALS:
        event_loop.add_signal_handler(signal_number, shutdown_event.set)
    link = _format_link(host, port, server.token)
    _print_link(link, is_local=host == LOOPBACK_ADDRESS)
    has_display = "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    # The browser opens a file that redirects, because other users could read the token from its command line.
    with tempfile.NamedTemporaryFile("w", suffix=".html") as redirect_file:
        if flags.browser and has_display:
            print(f'<meta http-equiv="refresh" content="0;url={escape(link)}">', file=redirect_file, flush=True)
            event_loop.run_in_executor(None, webbrowser.open, Path(redirect_file.name).as_uri())
        await shutdown_event.wait()
    await server.close()
