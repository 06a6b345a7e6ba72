"""Processes that save versioned checkpoints. They fork from one server, which imports torch once."""

import itertools
import multiprocessing
import os
import signal
import sys
from dataclasses import replace

import torch

from dvla.checkpoints import storage

FILE_AUDIT_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "fcntl.flock")


def make_versioned_checkpoint(template, version):
    """Every tensor and the config hold `version`, so that a mixture of two checkpoints can be detected."""
    weights = {f"tensor{index}": torch.full((8,), float(version)) for index in range(4)}
    return replace(template, weights=weights, suites=(str(version),))


def save_version(directory, template, version):
    storage.save_checkpoint(directory, make_versioned_checkpoint(template, version))


def save_repeatedly(directory, template, versions):
    for version in itertools.cycle(versions):
        save_version(directory, template, version)


def save_until_killed(directory, template, version, kill_event_index):
    """Sends itself SIGKILL just before the save's file operation with the index `kill_event_index`."""
    event_indices = itertools.count()

    def count_event(event, _):
        if event in FILE_AUDIT_EVENTS and next(event_indices) == kill_event_index:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_event)
    save_version(directory, template, version)
    os._exit(0)


def start_process(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dvla.checkpoints.storage"])
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process
