"""The MLflow UI on a store, bound to the loopback address."""

import os
import socket
import sys
from typing import NoReturn

from robust_transfer.errors import InputError
from robust_transfer.tracking.location import Location

HOST = "127.0.0.1"


def check_port(port: int) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Cannot use port {port} ({error}). Pick another with --port."
            ) from error


def serve(location: Location, port: int) -> NoReturn:
    """Become the server. The URI goes in the environment, where other users cannot read it."""
    environment = {
        **os.environ,
        "MLFLOW_BACKEND_STORE_URI": location.uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # its workers would take 2 GB
    }
    options = ["--host", HOST, "--port", str(port), "--workers", "1"]
    options += ["--artifacts-destination", str(location.folder / "artifacts")]
    options += ["--uvicorn-opts", "--log-level warning"]
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options], environment)
