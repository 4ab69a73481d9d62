"""Logging to wandb (offline, or to a loopback mock server), CSV and TensorBoard."""

import contextlib
import http.server
import json
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
from cli_helpers import (
    list_runs,
    read_result,
    run_train_process,
    start_train_process,
    train_new_run,
)

wandb_proto = pytest.importorskip("wandb.proto.wandb_internal_pb2")


def read_wandb_records(path):
    """Yield the records of a .wandb file: a 7-byte header, then chunks in blocks of 32 KiB."""
    content = path.read_bytes()
    offset = 7
    record_bytes = b""
    while offset + 7 <= len(content):
        if (remaining_block_bytes := -offset % 32768) < 7:
            offset += remaining_block_bytes
        _, chunk_size, chunk_type = struct.unpack_from("<IHB", content, offset)
        record_bytes += content[offset + 7 : offset + 7 + chunk_size]
        offset += 7 + chunk_size
        if chunk_type in (1, 4):  # A complete record, or the last chunk of one.
            yield wandb_proto.Record.FromString(record_bytes)
            record_bytes = b""


def parse_items(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


class MockWandbHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        variables = request.get("variables") or {}
        project = {"id": "p", "internalId": "p", "name": "pretrain-lightning", "entityName": "team"}
        project["entity"] = {"id": "e", "name": "team"}
        data = {"viewer": {"id": "u", "entity": "team", "username": "u"}, "project": project}
        if "upsertView" in request["query"]:
            self.server.upserts.append(variables)
            data = {"upsertView": {"view": {**variables, "id": "report1", "project": project}}}
        elif "models(" in request["query"]:
            page = {"hasNextPage": False, "endCursor": None}
            data = {"models": {"edges": [], "pageInfo": page}}
        elif "upsertBucket" in request["query"]:
            run = {"id": "r", "name": variables.get("name"), "project": project}
            data = {"upsertBucket": {"bucket": run, "inserted": True}}
            self.server.upserts.append(variables)
        elif "upsertModel" in request["query"]:
            data = {"upsertModel": {"project": project, "model": project, "inserted": True}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *_):
        pass


class UnauthorizedHandler(MockWandbHandler):
    def do_POST(self):
        self.send_error(401)


@contextlib.contextmanager
def serve_wandb(handler_class):
    """Yield a loopback server, and the environment of a user who is logged in to it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        server.upserts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "WANDB_MODE": "online",
            "WANDB_API_KEY": "0" * 40,
            "HOME": str(Path.cwd()),
        }
        yield server, environment
        server.shutdown()


def copy_environment_without(*names):
    return {name: value for name, value in os.environ.items() if name not in names}


def assert_wandb_file_matches_run(path):
    records = list(read_wandb_records(path))
    wandb_run = next(record.run for record in records if record.HasField("run"))
    config = parse_items(wandb_run.config.update)
    learning_rate = config["finetune.lr"]
    seed = config["seed"]
    (run_directory,) = (
        run
        for run in list_runs()
        if read_result(run)["settings"]["finetune.lr"] == learning_rate
        and read_result(run)["seed"] == seed
    )
    result = read_result(run_directory)
    assert wandb_run.display_name == f"ds finetune.lr={learning_rate} seed {seed}"
    assert wandb_run.run_group == "s"
    assert wandb_run.job_type == "ds"
    assert list(wandb_run.tags) == ["first", "2"]
    assert wandb_run.host != socket.gethostname()
    assert b"train.py" not in path.read_bytes()
    assert wandb_run.run_id == (run_directory / "wandb-id.txt").read_text()
    history = pd.DataFrame(
        parse_items(record.history.item) for record in records if record.HasField("history")
    )
    for stage in result["stages"]:
        assert history[f"{stage['name']}/loss"].dropna().tolist() == stage["curves"]["loss"]
    points = history[["setting/finetune_lr", "test_error"]].dropna().to_numpy().tolist()
    assert points == [[learning_rate, result["metrics"]["test_error"]]]
    assert not any(record.HasField("artifact") for record in records)


def test_sweep_logs_one_wandb_run_per_job_and_publishes_one_report():
    logged_out_environment = copy_environment_without("WANDB_MODE", "WANDB_API_KEY")
    logged_out_environment |= {"HOME": str(Path.cwd()), "NETRC": "none"}
    outcome = run_train_process(
        "logger=wandb",
        "logger.tags=[first,2]",
        "finetune.lr=0.01,0.02",
        "seed=0,1",
        "-m",
        env=logged_out_environment,
        stdin=subprocess.DEVNULL,
    )
    assert outcome.status == 0, outcome.out
    assert outcome.out.count("wandb: ") == 1

    wandb_paths = sorted(Path("outputs/s/wandb").glob("offline-run-*/*.wandb"))
    assert len(wandb_paths) == 4
    for path in wandb_paths:
        assert_wandb_file_matches_run(path)

    with serve_wandb(MockWandbHandler) as (server, environment):
        environment |= {"WANDB_ENTITY": "user-entity"}
        publish_statement = "assert not main(['report', 'outputs/s', '--wandb'])"
        code = f"from pretrain_lightning.cli import main; {publish_statement}; {publish_statement}"
        subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=120)
    assert [bool(view.get("id")) for view in server.upserts] == [False, True]
    assert server.upserts[0]["entityName"] == "user-entity"
    for metric_name in ("finetune/val_error", "setting/finetune_lr"):
        assert metric_name in server.upserts[0]["spec"]


@pytest.mark.parametrize(
    ("logger", "file_pattern"),
    [("csv", "metrics.csv"), ("tensorboard", "events.*")],
    ids=["csv", "tensorboard"],
)
def test_file_logger_records_curves(logger, file_pattern):
    (path,) = train_new_run(f"logger={logger}").rglob(file_pattern)
    assert b"layer2/step2-dae/loss" in path.read_bytes()


@pytest.mark.slow
def test_unreachable_server_falls_back_to_offline_logging():
    environment = copy_environment_without("WANDB_MODE") | {"WANDB_API_KEY": "0" * 40}
    outcome = run_train_process("logger=wandb", env=environment)
    assert (outcome.status, len(list_runs())) == (0, 1), outcome.out
    assert "logs offline" in outcome.out


@pytest.mark.slow
def test_results_are_saved_after_connection_loss_during_training():
    with serve_wandb(MockWandbHandler) as (server, environment):
        process = start_train_process(
            "logger=wandb", "schedule.epochs=40", "finetune.lr=0.1,0.2", "-m", env=environment
        )
        while process.poll() is None and not any(Path().rglob("checkpoint.ckpt")):
            time.sleep(0.01)
    try:
        output, _ = process.communicate(timeout=200)
    finally:
        process.kill()
    assert server.upserts
    assert (process.returncode, len(list_runs())) == (0, 2), output
    assert "Traceback" not in output


@pytest.mark.slow
def test_malformed_api_key_fails_before_training():
    with serve_wandb(UnauthorizedHandler) as (_, environment):
        outcome = run_train_process(
            "logger=wandb", env=environment | {"WANDB_API_KEY": "not a key"}
        )
    assert (outcome.status, list_runs()) == (2, []), outcome.out
    assert "wandb login --relogin" in outcome.out
    assert "Traceback" not in outcome.out


@pytest.mark.slow
def test_rejected_api_key_falls_back_to_offline_logging():
    with serve_wandb(UnauthorizedHandler) as (_, environment):
        outcome = run_train_process("logger=wandb", env=environment)
    assert (outcome.status, len(list_runs())) == (0, 1), outcome.out
    assert "logs offline" in outcome.out
    assert "Traceback" not in outcome.out


def test_train_does_not_modify_active_wandb_run():
    import wandb

    with wandb.init(mode="offline", dir=Path.cwd()) as user_run:
        train_new_run("logger=wandb")
        assert wandb.run is user_run
        user_run.log({"user_metric": 1})
        assert "test_error" not in dict(user_run.summary)
    assert len(list(Path("outputs/s/wandb").glob("offline-run-*"))) == 1
