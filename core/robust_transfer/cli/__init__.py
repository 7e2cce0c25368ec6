"""The `robust-transfer` command. Heavy libraries load inside commands, so `--help` is quick."""

from robust_transfer.cli.app import main

__all__ = ["main"]
