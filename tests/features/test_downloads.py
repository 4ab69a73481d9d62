"""Downloads of checkpoints, from a mock of the Hub on the loopback interface."""

import http.server
import json
import shutil
import threading
from hashlib import sha1
from pathlib import Path
from urllib.parse import unquote, urlsplit

import checkpoint_helpers
import numpy as np
import pytest

from pretrain_lightning import InputError
from pretrain_lightning.data.features import hub
from pretrain_lightning.data.features.backbone import Backbone
from pretrain_lightning.data.features.checkpoint_spec import CheckpointSpec
from pretrain_lightning.data.features.hub import _download_snapshot
from pretrain_lightning.estimators.lists import make_list_source

huggingface_hub = pytest.importorskip("huggingface_hub")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

REPOSITORY_ID = "example/encoder"
FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40
LARGE_TIMEOUT = 1_500_000_000


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Handler that serves each commit from the directory of that name, without keep-alive."""

    def do_GET(self):
        self.server.request_count += 1
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")
        _, _, _, action, revision, *file_parts = [*parts, "revision", "main"][: max(5, len(parts))]
        commit = self.server.refs.get(revision, revision)
        path = Path(commit, *file_parts)
        error = None
        body = b""
        if not Path(commit).is_dir():
            error = 404, "RevisionNotFound"
        elif action == "revision":
            body = json.dumps({"id": REPOSITORY_ID, "sha": commit}).encode()
        elif action == "tree":
            entries = [
                {"type": "file", "path": str(file.relative_to(path)), "size": 1, "oid": file.name}
                for file in path.rglob("*.*")
            ]
            body = json.dumps(entries).encode()
        elif self.server.is_gated:
            error = 401, "GatedRepo"
        else:
            body = path.read_bytes()
        self.send_response(error[0] if error else 200)
        if error:
            self.send_header("X-Error-Code", error[1])
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def stop_server(server):
    server.shutdown()
    server.server_close()


@pytest.fixture
def server(bert, monkeypatch):
    checkpoint_helpers.save_sentence_transformer(bert, FIRST_COMMIT, modules=[modules.Dense(48, 8)])
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.refs = {"main": FIRST_COMMIT, "v1": FIRST_COMMIT}
    server.is_gated = False
    server.request_count = 0
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(Path("hub").absolute()),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_ETAG_TIMEOUT": LARGE_TIMEOUT,
        "HF_HUB_DOWNLOAD_TIMEOUT": LARGE_TIMEOUT,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(hub, "_download_snapshot", _download_snapshot)
    yield server
    stop_server(server)


def find_backbone(name=REPOSITORY_ID):
    return Backbone.from_name(name, "text", "Do without")


def get_settings(**options):
    source = make_list_source(["aax abx", "abx acx", "acx aax"])
    CheckpointSpec(**options).attach_features(source)
    return source.checkpoints


def populate_partial_cache():
    """Cache the files that transformers reads, without the repository's listing."""
    with hub.clamp_hub_timeouts():
        for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            huggingface_hub.hf_hub_download(REPOSITORY_ID, name)


def test_download_prints_size_and_is_cached_for_offline_use(server, capsys):
    backbone = find_backbone()
    assert f"Downloading {REPOSITORY_ID} (1 MB)" in capsys.readouterr().err
    assert huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT == LARGE_TIMEOUT
    expected = find_backbone(f"./{FIRST_COMMIT}").compute_features(["aax"])
    server.request_count = 0
    np.testing.assert_array_equal(backbone.compute_features(["aax"]), expected)
    assert backbone.fetch_verified_directory().name == FIRST_COMMIT
    assert server.request_count == 0
    stop_server(server)
    assert find_backbone() == backbone
    with pytest.raises(InputError, match="Connection refused"):
        find_backbone("example/other")


def test_stored_backbone_completes_a_partial_cache(server):
    backbone = find_backbone()
    shutil.rmtree("hub")
    populate_partial_cache()
    assert hub.compute_fingerprints(backbone.fetch_verified_directory()) == backbone.files


def test_partial_cache_is_rejected_offline(server):
    populate_partial_cache()
    stop_server(server)
    with pytest.raises(InputError, match=r"may lack modules\.json"):
        find_backbone()


def test_errors_state_the_cause(server):
    with pytest.raises(InputError, match="RevisionNotFoundError"):
        find_backbone(f"{REPOSITORY_ID}@v2")
    server.is_gated = True
    with pytest.raises(InputError, match="gated"):
        find_backbone()


def test_setting_depends_on_file_contents_of_the_revision(server):
    expected = get_settings(backbone=REPOSITORY_ID)["backbone"]
    pinned_name = find_backbone().display_name
    shutil.copytree(FIRST_COMMIT, SECOND_COMMIT)
    Path(SECOND_COMMIT, "README.md").write_text("A new model card.")
    server.refs["main"] = SECOND_COMMIT
    assert get_settings(backbone=REPOSITORY_ID)["backbone"] == expected
    server.refs["main"] = "c" * 40
    config_path = Path(shutil.copytree(FIRST_COMMIT, "c" * 40), "1_Pooling/config.json")
    config_path.write_text(config_path.read_text().replace('"mean"', '"max"'))
    assert get_settings(backbone=REPOSITORY_ID)["backbone"] != expected
    assert get_settings(backbone=pinned_name)["backbone"] == expected
    assert get_settings(backbone="none", teacher=f"{REPOSITORY_ID}@v1")["teacher"] == expected
