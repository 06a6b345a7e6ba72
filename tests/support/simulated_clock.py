"""A Clock on the emulator's simulated time, shared by any number of threads and processes.

Each thread or process that the clock starts is attached to it: time is paused until that thread sleeps. So are the
jobs of the policy's and the tracker's executors. A scheduler stall therefore takes no simulated time, and cannot trip
a watchdog. An attached thread must wait only through the clock, or for something that needs no simulated time.

As a script, it runs a module on that clock: simulated_clock.py DIRECTORY MODULE [ARGUMENT ...]
"""

import math
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dvla.robot.clock import Clock, get_clock, set_clock
from support.emulator import (
    CLOCK_REQUEST,
    IS_DROPPED_INDEX,
    IS_UNPLUGGED_INDEX,
    STATE_TIME_INDEX,
    TIME_INDEX,
    open_shared_memory,
)

ATTACHED_EXECUTORS = ("policy", "tracker")  # by thread name
DEADLOCK_TIMEOUT_S = 120  # of real time
MAX_STATE_AGE_S = 0.007  # that ur-rtde's own receiving thread may trail the clock by
SUBPROCESS_JOB_DURATION_S = 0.3  # real networks run there, and need not hold the clock for every frame


class ClockStopped(BaseException):
    """The emulator has exited."""


class ClockConnection:
    """One client of the emulator's clock. Time is paused from its creation until it sets a later limit or closes."""

    def __init__(self, directory):
        self.socket = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            self.socket.connect(f"{directory}/clock")
        self.socket.settimeout(DEADLOCK_TIMEOUT_S)
        self.job_count = 0

    def set_limit(self, limit, wake=False):
        """Lets time advance up to `limit`. With `wake`, the emulator sends one byte when it gets there."""
        with suppress(OSError):
            self.socket.send(CLOCK_REQUEST.pack(limit, wake))

    def sleep_until(self, deadline):
        """Blocks until the simulated time is `deadline`."""
        self.set_limit(deadline, wake=True)
        try:
            if self.socket.recv(1):
                return
        except TimeoutError:
            raise AssertionError("an attached thread blocks the simulated clock") from None
        except OSError:
            pass
        raise ClockStopped

    def close(self):
        self.socket.close()


class SimulatedClock(Clock):
    """The clock of one emulator.

    Args:
        directory: Holds the emulator's clock socket and shared memory.
        job_duration_s: An executor's job takes at most this much simulated time, plus what it sleeps.
    """

    def __init__(self, directory, job_duration_s=0):
        self.directory = directory
        self.job_duration_s = job_duration_s
        self.memory = open_shared_memory(directory)
        self.thread_state = threading.local()
        self.lock = threading.Lock()
        self.executor_connections = {}

    def get_time(self):
        return self.memory[TIME_INDEX]

    def sleep(self, duration_s):
        self.sleep_until(self.get_time() + duration_s)

    def sleep_until(self, deadline):
        if connection := getattr(self.thread_state, "connection", None):
            connection.sleep_until(deadline)
        else:
            with self.attach_thread():
                self.sleep_until(deadline)

    @contextmanager
    def attach_thread(self, connection=None):
        """Within this context, time advances only while the calling thread sleeps on the clock."""
        connection = connection or ClockConnection(self.directory)
        self.thread_state.connection = connection
        try:
            yield
        finally:
            self.thread_state.connection = None
            connection.close()

    def start_thread(self, target, name):
        connection = ClockConnection(self.directory)

        def run_attached():
            with suppress(ClockStopped), self.attach_thread(connection):
                target()

        return super().start_thread(run_attached, name)

    def get_command(self, module, arguments):
        """Returns the command line that runs `module` on this clock."""
        return [sys.executable, "-m", "support.simulated_clock", self.directory, module, *map(str, arguments)]

    def start_module(self, module, arguments, pass_fds=(), env=os.environ, **options):
        """The child inherits a connection, which holds the clock until its main thread is attached."""
        connection = ClockConnection(self.directory)
        descriptor = connection.socket.fileno()
        with connection.socket:
            return subprocess.Popen(
                self.get_command(module, arguments),
                pass_fds=[*pass_fds, descriptor],
                env=env | {"STARTUP_DESCRIPTOR": str(descriptor)},
                **options,
            )

    def submit_job(self, submit, executor, function, /, *args, **kwargs):
        """Wraps `submit`, the original `ThreadPoolExecutor.submit`, so that time waits for an attached executor."""
        if executor._thread_name_prefix not in ATTACHED_EXECUTORS:
            return submit(executor, function, *args, **kwargs)
        with self.lock:
            if executor not in self.executor_connections:
                self.executor_connections[executor] = ClockConnection(self.directory)
            connection = self.executor_connections[executor]
            connection.job_count += 1
            if connection.job_count == 1:
                connection.set_limit(self.get_time() + self.job_duration_s)

        def run_job():
            self.thread_state.connection = connection
            return function(*args, **kwargs)

        def finish_job(_=None):
            with self.lock:
                connection.job_count -= 1
                if connection.job_count == 0:
                    connection.set_limit(math.inf)

        try:
            future = submit(executor, run_job)
        except RuntimeError:  # the executor has been shut down
            finish_job()
            raise
        future.add_done_callback(finish_job)
        return future

    def get_synchronized_state(self, controller, get_state):
        """Waits for ur-rtde's receiving thread, which runs in real time, to catch up with the emulator."""
        interface = controller.receive_interface
        while interface.isConnected():
            is_behind = interface.getTimestamp() < self.memory[STATE_TIME_INDEX] - MAX_STATE_AGE_S
            if not (is_behind or self.memory[IS_DROPPED_INDEX]):
                break
            time.sleep(0.0001)
        return get_state(controller)

    @contextmanager
    def install(self):
        """Makes this the process's clock, and moves the libraries' real-time dependencies onto it."""
        from dynamixel_sdk import PortHandler

        from dvla.robot.ur5e.rtde_controller import RtdeController

        def is_packet_timeout(_):
            return self.memory[IS_UNPLUGGED_INDEX] or not Path(self.directory).exists()

        submit = ThreadPoolExecutor.submit
        get_state = RtdeController.get_state
        replacements = {
            (ThreadPoolExecutor, "submit"): lambda *args, **kwargs: self.submit_job(submit, *args, **kwargs),
            (RtdeController, "get_state"): lambda controller: self.get_synchronized_state(controller, get_state),
            (PortHandler, "isPacketTimeout"): is_packet_timeout,
        }
        with ExitStack() as stack:
            stack.callback(set_clock, get_clock())
            set_clock(self)
            for (owner, name), replacement in replacements.items():
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
            yield
        for connection in self.executor_connections.values():
            connection.close()


def run_module(directory, module, *arguments):
    """Runs `module` as the main module, on the clock of the emulator in `directory`."""
    clock = SimulatedClock(directory, SUBPROCESS_JOB_DURATION_S)
    sys.argv = [module, *arguments]
    with ExitStack() as stack:
        stack.enter_context(clock.install())
        stack.enter_context(suppress(ClockStopped))
        if descriptor := os.environ.pop("STARTUP_DESCRIPTOR", None):
            stack.enter_context(clock.attach_thread())
            os.close(int(descriptor))
        runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    sys.path.insert(1, str(Path(__file__).parents[2]))  # for run_robot.py
    run_module(*sys.argv[1:])
