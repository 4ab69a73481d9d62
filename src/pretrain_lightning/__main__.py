"""Entry point for `python -m pretrain_lightning`, equivalent to `pretrain-lightning`."""

from pretrain_lightning.cli import run

if __name__ == "__main__":
    run()
