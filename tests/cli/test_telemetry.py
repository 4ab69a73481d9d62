"""The command sends no requests to wandb unless the user is logged in."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


@pytest.mark.slow
def test_train_sends_no_wandb_request_without_api_key(tmp_path):
    requests = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)
            return super().parse_request()

    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("WANDB_")
    }
    environment["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = "http://127.0.0.1:9"
    command = [sys.executable, "-m", "pretrain_lightning", "train", "schedule=none"]
    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment |= {
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "HOME": str(tmp_path),
        }
        process = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        server.shutdown()
    assert (process.returncode, requests) == (0, [])
    assert "shutdown" not in process.stderr
