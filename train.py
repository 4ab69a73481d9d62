"""Entry point that is equivalent to `pretrain-lightning train`."""

import sys

from pretrain_lightning.cli import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
