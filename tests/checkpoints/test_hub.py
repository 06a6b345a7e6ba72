"""How a name becomes a checkpoint directory. The real huggingface_hub client talks to a mock Hub on the loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from support.common import DATA_DIRECTORY, compute_max_error, get_tiny_policy, load_external_policy
from support.external_checkpoints import ACTION_TOLERANCE

from dvla import Policy, UserError
from dvla.checkpoints import storage

REPOSITORY = "lerobot/pi0_base"


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves `server.revisions`, which maps each revision of REPOSITORY to its files, and logs `server.downloads`."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        for revision, files in self.server.revisions.items():
            commit = hashlib.sha1(revision.encode()).hexdigest()
            route = path.replace(commit, revision)
            if route == f"/api/models/{REPOSITORY}/revision/{revision}":
                return self.send_content(json.dumps({"id": REPOSITORY, "sha": commit}).encode(), commit)
            if route == f"/api/models/{REPOSITORY}/tree/{revision}":
                entries = [
                    {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                    for name, content in files.items()
                ]
                return self.send_content(json.dumps(entries).encode(), commit)
            name = route.removeprefix(f"/{REPOSITORY}/resolve/{revision}/")
            if name in files:
                self.server.downloads.add(name)
                return self.send_content(files[name], commit)
        return self.send_error(404)

    do_HEAD = do_GET

    def send_content(self, content, commit):
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def mock_hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.revisions = {}
        server.downloads = set()
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def read_checkpoint_files(name, prefix=""):
    """Returns the content of each file of the checkpoint tests/data/`name`, by `prefix` and relative path."""
    directory = DATA_DIRECTORY / name
    paths = [path for path in directory.rglob("*") if path.is_file() and path.suffix != ".npz"]
    return {prefix + path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_existing_path_overrides_a_hub_id_but_its_parent_does_not(mock_hub):
    mock_hub.revisions["main"] = read_checkpoint_files("lerobot")
    Path("lerobot").mkdir()
    assert load_external_policy(REPOSITORY).config.horizon == 50
    get_tiny_policy(None).save(REPOSITORY)
    assert Policy.load(REPOSITORY, device="cpu").config.horizon == 4
    assert load_external_policy(f"hf://{REPOSITORY}").config.horizon == 50


def test_existing_path_overrides_the_bundled_policy():
    Path("small").mkdir()
    with pytest.raises(FileNotFoundError, match=r"\./small hides the bundled policy"):
        Policy.load("small", device="cpu")
    get_tiny_policy(None).save("small")
    assert Policy.load("small", device="cpu").fingerprint == storage.compute_fingerprint(Path("small"))


def test_only_one_checkpoint_of_a_training_run_is_downloaded(mock_hub):
    files = {}
    for step in ("001000", "002000"):
        files |= read_checkpoint_files("lerobot", f"checkpoints/{step}/pretrained_model/")
        files[f"checkpoints/{step}/training_state/optimizer_state.safetensors"] = b"optimizer state"
    mock_hub.revisions["main"] = files
    with pytest.raises(UserError, match=f"2 checkpoints.*001000.*hf://{REPOSITORY}/checkpoints/002000"):
        load_external_policy(REPOSITORY)
    assert not mock_hub.downloads

    policy = load_external_policy(f"hf://{REPOSITORY}/checkpoints/001000")
    assert compute_max_error(policy, "lerobot", [2]) < ACTION_TOLERANCE
    assert mock_hub.downloads == set(read_checkpoint_files("lerobot", "checkpoints/001000/pretrained_model/"))
    mock_hub.revisions["main"] = files | read_checkpoint_files("lerobot")
    mock_hub.revisions["final"] = mock_hub.revisions["main"]
    mock_hub.downloads.clear()
    assert load_external_policy(f"{REPOSITORY}@final").config.horizon == 50
    assert mock_hub.downloads <= set(read_checkpoint_files("lerobot"))


def test_openpi_step_directory_loads_from_a_revision_and_then_offline(mock_hub, monkeypatch):
    expected_files = read_checkpoint_files("openpi_jax", "29999/")
    mock_hub.revisions["v2"] = expected_files | {"29999/train_state/_METADATA": b"optimizer state"}
    assert compute_max_error(load_external_policy(f"{REPOSITORY}@v2"), "openpi_jax", [2]) < ACTION_TOLERANCE
    assert mock_hub.downloads == set(expected_files) - {"29999/_CHECKPOINT_METADATA"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    mock_hub.revisions.clear()
    policy = load_external_policy(f"{REPOSITORY}@v2/29999/params")
    assert compute_max_error(policy, "openpi_jax", [2]) < ACTION_TOLERANCE


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": b'{"type": "smolvla"}', "model.safetensors": b"weights"}, "model type 'smolvla'"),
        ({"params/_METADATA": b'{"tree_metadata": {"time_mlp_in": {}}}', "params/d/0": b"weights"}, "is π0.5"),
        ({"config.json": b'{"type": "pi0"}', "pytorch_model_fsdp_0/__0_0.distcp": b"weights"}, "lerobot-convert-dcp"),
    ],
)
def test_unusable_model_is_rejected_before_its_weights_are_downloaded(mock_hub, files, message):
    mock_hub.revisions["main"] = files
    with pytest.raises(UserError, match=message):
        load_external_policy(REPOSITORY)
    assert mock_hub.downloads <= {"config.json", "params/_METADATA"}


def test_name_that_is_neither_a_path_nor_on_the_hub_is_rejected():
    with pytest.raises(FileNotFoundError, match="runs/typo is not an existing path, and the Hub request for it failed"):
        load_external_policy("runs/typo")
