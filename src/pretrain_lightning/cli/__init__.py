"""The `pretrain-lightning` command. No other package imports Hydra."""

from pretrain_lightning.cli.commands import main, run

__all__ = ["main", "run"]
