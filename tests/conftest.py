import os

# Disable network access before any module imports wandb.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    ORT_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
)

import pytest
import torch


@pytest.fixture(autouse=True)
def _seed_and_enter_temporary_directory(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _isolate_cache_and_forbid_downloads(request, tmp_path, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        package = "pretrain_lightning.data.features"
        monkeypatch.setattr(f"{package}.cache.get_cache_directory", lambda: tmp_path / "cache")
        monkeypatch.setattr(f"{package}.hub._download_snapshot", lambda name, *_: pytest.fail(name))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    import checkpoint_helpers

    return checkpoint_helpers.save_tiny_bert(tmp_path_factory.mktemp("checkpoints") / "bert")


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    import checkpoint_helpers

    return checkpoint_helpers.save_tiny_vit(tmp_path_factory.mktemp("checkpoints") / "vit")


@pytest.fixture
def noise():
    from pretrain_lightning.nn.sampling import RandomGenerator

    return RandomGenerator(0)


@pytest.fixture
def keep_unevaluated_stages(monkeypatch):
    """Run every callback stage on a few tabular labels, for tests that are not about selection."""
    monkeypatch.setattr("pretrain_lightning.callback.budget.can_run_unevaluated", lambda *_: True)
