"""Wrote the files beside it, and the values in expected/ that release 0.1.0 computed from them.

It uses that release's internals, so run it only against a checkout of commit 4752552:

    PYTHONPATH=$RELEASE:$RELEASE/tests python generate.py [STEP...]
"""

import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from helpers import logged, script, start, until
from rig import BLUE, RED, Emulator, colour_tracker

from dvla import Instruction, Policy, checkpoint
from dvla.data.dataset import Dataset
from dvla.data.schema import decode_masks
from dvla.embodiment import EMBODIMENTS
from dvla.files import read_rows, write_json
from dvla.model.config import Config, Stack
from dvla.model.prompting import DeicticVLA
from dvla.results import trials as trial_results
from dvla.results.report import Report, report
from dvla.robot import settings
from dvla.robot.annotate import Annotate, sidecar
from dvla.robot.commands import Setup
from dvla.robot.loop import Notice
from dvla.robot.record import Record, dataset_for
from dvla.robot.schedule import Protocol
from dvla.robot.trials import Trials, results_for
from dvla.robot.ur5e import UR5e
from dvla.tokenizer import Tokenizer
from dvla.training import loop
from dvla.training.recipe import Run

TEMPORARY_DIRECTORY = Path(tempfile.mkdtemp())
EXPECTED = Path("expected")
PROTOCOL = """seed = 3
[policies.first]
path = "training"
modes = ["li"]
[policies.second]
path = "checkpoints/ur5e"
modes = ["li"]
[[group]]
task = "Squares"
condition = "TL1"
scenes = ["put the red square on the blue one | red on the left", "wave"]
"""


def run_script(name, *arguments):
    result = script(name, *arguments)
    assert result.returncode == 0, result.stderr


@contextmanager
def open_cell():
    with closing(Emulator(Path(tempfile.mkdtemp()))) as emulator:
        cell = Setup(config=emulator.config).cell()
        with closing(UR5e(cell)) as robot:
            yield emulator, cell, robot


def run_episode(session):
    session.ticket = session.stops
    session.start()
    time.sleep(0.5)
    session.stop(Notice("stopped"))
    until(lambda: not session.running)


def save_dataset_values(directory):
    """The first and last frame of each episode. Images are subsampled by 4."""
    dataset = Dataset(directory, TEMPORARY_DIRECTORY)
    arrays = {}
    wordings = {}
    for episode_index, episode in enumerate(dataset.episodes):
        arrays[f"{episode_index}/states"] = episode.states.read()
        for frame_index in (0, len(episode) - 1):
            prefix = f"{episode_index}/{frame_index}"
            for camera in dataset.cameras:
                arrays[f"{prefix}/{camera}"] = episode.image(camera, frame_index)[::4, ::4]
            labels = [episode.label(frame_index, 4), *episode.alternatives(frame_index, 4)]
            wordings[prefix] = [label.wordings for label in labels]
            for label_index, label in enumerate(labels):
                arrays[f"{prefix}/{label_index}/actions"] = label.actions
                for role, code in label.masks.items():
                    if code:
                        arrays[f"{prefix}/{label_index}/{role}"] = decode_masks(code, dataset.image_shape)
    np.savez_compressed(EXPECTED / f"{directory.name}.npz", **arrays)
    (EXPECTED / f"{directory.name}.json").write_text(json.dumps(wordings) + "\n")


def write_demonstrations():
    flags = ["--suite=object-full-shuffle", "--episodes=1", "--every=40", "--relabel", "--draft", "--workers=1"]
    run_script("train.py", "demos", *flags, "--out", "datasets/demonstrations")
    save_dataset_values(Path("datasets/demonstrations"))


def write_recording():
    directory = Path("datasets/recording")
    with open_cell() as (emulator, cell, robot), dataset_for(cell, directory):
        emulator.set(wave=0.02)
        with closing(Record(robot, colour_tracker(), directory)) as session:
            session.enter("li", "put the red square on the blue one")
            session.enter("vli", "put this there")
            session.click(session.frame(), "target", "select", list(RED))
            session.click(session.frame(), "goal", "select", list(BLUE))
            run_episode(session)
            session.keep()
            session.enter("li", "wave")
            session.enter("vli", "")
            run_episode(session)
            session.keep()
    save_dataset_values(directory)


def write_annotations():
    """Episode 0 is complete, episode 1 is a draft, and episode 2 has no annotation."""
    dataset = Dataset(Path("../datasets/lerobot_v3"), TEMPORARY_DIRECTORY)
    directory = Path("annotations")
    with sidecar(dataset, directory), closing(Annotate(dataset, directory, colour_tracker())) as session:
        for is_complete in (True, False):
            image = session.frame().images["base"].astype(int)
            saturation = np.ptp(image, axis=-1)
            center = np.median(np.argwhere(saturation > 0.8 * saturation.max()), 0) / image.shape[:2]
            session.click(session.frame(), "target", "select", center[::-1].tolist())
            session.enter("vli", "pick this up")
            session.propagate()
            if is_complete:
                session.save()
    save_dataset_values(directory)


def save_policy_values(directory, dataset_directory):
    policy = Policy.load(directory, device="cpu")
    dataset = Dataset(dataset_directory, TEMPORARY_DIRECTORY)
    episode = dataset.episodes[0]
    images = {camera: episode.image(camera, 0)[::4, ::4] for camera in dataset.cameras}
    codes = episode.label(0, 1).masks
    masks = {role: decode_masks(codes[role], dataset.image_shape)[0][::4, ::4] for role in ("target", "goal")}
    state = episode.states.read()[0]
    noise = np.random.default_rng(0).normal(size=policy.noise_shape)
    instructions = {"li": "put this there", "vli": Instruction("put this there", **masks), "vi": Instruction(**masks)}
    actions = {mode: policy.act(images, state, instruction, noise=noise) for mode, instruction in instructions.items()}
    fingerprint = checkpoint.fingerprint(directory)
    values = images | masks | actions | {"state": state, "noise": noise, "fingerprint": fingerprint}
    np.savez_compressed(EXPECTED / f"{directory.name}.npz", **values)


def write_checkpoints():
    torch.manual_seed(0)
    stack = Stack(width=16, depth=2, mlp=16, heads=2, head_dim=8)
    tokenizer = Tokenizer(Path("../tokenizer.model").read_bytes())
    config = Config(replace(stack, depth=1), stack, stack, 32, 8, len(tokenizer), pad_dim=8, horizon=10, flow_steps=2)
    base = checkpoint.Checkpoint(config, DeicticVLA(config).state_dict(), tokenizer, EMBODIMENTS["libero"])
    checkpoint.write(TEMPORARY_DIRECTORY / "base", base)
    for name, dataset_name, method in (("libero", "demonstrations", "mp-late"), ("ur5e", "recording", "vp-bbox")):
        dataset_directory = Path("datasets") / dataset_name
        run = Run((dataset_directory,), TEMPORARY_DIRECTORY / name, init=str(TEMPORARY_DIRECTORY / "base"))
        loop.train(replace(run, method=method, steps=40, batch_size=8, precision="float32"))
        Policy.load(run.out).save(Path("checkpoints") / name)
        save_policy_values(Path("checkpoints") / name, dataset_directory)


def write_training():
    """Stopped after step 2 of 6, so resuming needs the optimizer state and then begins the second stage."""
    run = Run((Path("datasets/recording"),), Path("training"), init="checkpoints/libero", steps=6, batch_size=8)
    run = replace(run, precision="float32", save_every=2)
    save = loop.Trainer.save

    def save_and_interrupt(trainer, stage):
        save(trainer, stage)
        raise KeyboardInterrupt

    with patch.object(loop.Trainer, "save", save_and_interrupt), patch("socket.gethostname", lambda: "host"):
        try:
            loop.train(run)
        except KeyboardInterrupt:
            resumed = replace(run, out=shutil.copytree(run.out, TEMPORARY_DIRECTORY / "resumed"))
    loop.train(resumed)
    write_json(EXPECTED / "training.json", {mode: logged(resumed, f"loss/{mode}") for mode in ("li", "vli", "vi")})
    save_policy_values(resumed.out, Path("datasets/recording"))


def write_evaluations():
    flags = ["--suite", "object-target-swap", "--tasks", 2, "--mode", "vi", "--draft", "--videos", 0, "--workers", 1]
    run_script("eval_sim.py", *flags, "--trials", 3, "--masks", "both", "--out", "evaluations/complete")
    flags = ["--suite", "spatial", "--tasks", 0, "--mode", "vi", "--draft", "--videos", 0, "--workers", 1]
    flags += ["--trials", 2, "--policy", "checkpoints/libero"]
    process = start("eval_sim.py", *flags, "--out", "evaluations/interrupted")
    until(lambda: read_rows(Path("evaluations/interrupted/episodes.jsonl")), 600)
    process.kill()
    resumed = shutil.copytree("evaluations/interrupted", TEMPORARY_DIRECTORY / "evaluation")
    run_script("eval_sim.py", *flags, "--out", resumed)
    shutil.copy(resumed / "episodes.jsonl", EXPECTED / "resumed-episodes.jsonl")
    report(Report((Path("evaluations/complete"), Path("evaluations/interrupted")), out=TEMPORARY_DIRECTORY))
    shutil.copy(TEMPORARY_DIRECTORY / "report.csv", EXPECTED / "evaluations.csv")


def run_trials(directory, outcomes):
    protocol = settings.load(Path("trials.toml"), Protocol)
    policies = {name: Policy.load(entry.path) for name, entry in protocol.policies.items()}
    fingerprints = {name: checkpoint.fingerprint(Path(entry.path)) for name, entry in protocol.policies.items()}
    with (
        open_cell() as (_, _, robot),
        results_for(protocol, fingerprints, directory),
        closing(Trials(robot, colour_tracker(), protocol, policies, directory)) as session,
    ):
        for outcome in outcomes:
            if not session.overlay:
                session.capture()
            run_episode(session)
            if outcome == "void":
                session.enter("note", "a block fell")
            if outcome:
                session.score(outcome)


def write_trials():
    """Three of four trials are scored, and the program ended during the fourth."""
    Path("trials.toml").write_text(PROTOCOL)
    run_trials(Path("trials"), ["void", "success", "failure", "success", None])
    for name, outcomes in (("unblinded", []), ("resumed", ["failure"])):
        directory = shutil.copytree("trials", TEMPORARY_DIRECTORY / f"trials-{name}")
        run_trials(directory, outcomes)
        trial_results.report(directory, unblind=True)
        shutil.copy(directory / "report.csv", EXPECTED / f"trials-{name}.csv")
        shutil.copy(directory / "trials.jsonl", EXPECTED / "resumed-trials.jsonl")


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    EXPECTED.mkdir(exist_ok=True)
    all_steps = ["demonstrations", "recording", "annotations", "checkpoints", "training", "evaluations", "trials"]
    for step in sys.argv[1:] or all_steps:
        globals()[f"write_{step}"]()
