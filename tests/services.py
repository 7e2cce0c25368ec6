"""Real servers for tests: PostgreSQL, `mlflow server` and a one-node Slurm, all on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

PATIENCE_SECONDS = 900


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still waiting for {what}.")
        time.sleep(0.2)
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def daemon(command, log, ready, stop=signal.SIGKILL, **options):
    """A process group of its own, from when `ready()` holds until the block ends."""
    with log.open("ab") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, start_new_session=True, **options
        )
    try:
        wait_until(lambda: process.poll() is not None or ready(), command[0])
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, stop)
        process.wait()


@contextmanager
def postgresql(password):
    """The URI of an empty database."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if not programs:
        pytest.skip("PostgreSQL is not installed")
    pytest.importorskip("psycopg2")
    user, port = "postgres" if os.geteuid() == 0 else None, str(free_port())  # it refuses root
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if user:
            shutil.chown(folder, user)
        (folder / "password").write_text(password)
        create = ["-U", "mlflow", "-A", "scram-sha-256", "--pwfile=password", "--no-sync", "data"]
        options = {"user": user, "cwd": folder}
        subprocess.run([programs / "initdb", *create], check=True, capture_output=True, **options)
        address = ["-h", "127.0.0.1", "-p", port]
        with daemon(
            [programs / "postgres", "-D", "data", "-F", "-k", "", *address],
            folder / "log",
            lambda: succeeds(programs / "pg_isready", *address),
            signal.SIGQUIT,
            **options,
        ):
            yield f"postgresql+psycopg2://mlflow:{password}@127.0.0.1:{port}/postgres"


@contextmanager
def served_model(options):
    """`mlflow models serve`, as a function from a request's body to its answer."""
    port, folder = free_port(), Path.cwd()
    address, opener = f"http://127.0.0.1:{port}", build_opener(ProxyHandler({}))
    command = [sys.executable, "-m", "mlflow", "models", "serve", *options]
    command += ["--host", "127.0.0.1", "--port", port]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def ready():
        with suppress(OSError), opener.open(f"{address}/ping"):
            return True

    def ask(body, kind="application/json"):
        request = Request(f"{address}/invocations", body.encode(), {"Content-Type": kind})
        try:
            with opener.open(request) as answer:
                return json.load(answer)
        except HTTPError as refusal:
            return {"refused": refusal.read().decode()}

    environment = {**os.environ, "PATH": path, "MLFLOW_MODEL_CATALOG_URI": ""}
    with daemon(command, folder / "server.log", ready, env=environment):
        yield ask


class TrackingServer:
    """`mlflow server`, which keeps the artifacts itself. It can be killed and started again."""

    def __init__(self, database, folder):
        self.database, self.folder, self.port = database, folder, free_port()
        self.uri, self._running = f"http://127.0.0.1:{self.port}", None

    def start(self):
        if self._running:
            return
        command = [sys.executable, "-m", "mlflow", "server", "--workers", 1]
        command += ["--host", "127.0.0.1", "--port", self.port]
        command += ["--artifacts-destination", self.folder / "artifacts"]
        environment = {
            **os.environ,
            "MLFLOW_BACKEND_STORE_URI": self.database,
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }
        running, log = ExitStack(), self.folder / "log"
        running.enter_context(daemon(command, log, self._listens, env=environment, cwd=self.folder))
        self._running = running

    def kill(self):
        if self._running:
            self._running.close()
            self._running = None
            wait_until(lambda: not self._listens(), "the server to end")

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def loopback_only(folder):
    """The prefix of commands that are to see no network but a loopback of their own.

    Slurm and torch's rendezvous would otherwise listen on every interface.
    """
    if not (all(map(shutil.which, ("unshare", "nsenter", "ip"))) and succeeds(*_UNSHARE, "true")):
        pytest.skip("it needs root, iproute2 and network namespaces")
    # The resolver reports no IPv4 address unless there is one besides 127.0.0.1.
    script = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost"
    command = [*_UNSHARE, "sh", "-c", f"{script} && touch up && exec sleep infinity"]
    with daemon(command, folder / "namespace.log", (folder / "up").exists, cwd=folder) as holder:
        yield [shutil.which("nsenter"), "--net", "--uts", f"--target={holder.pid}"]


_UNSHARE = ("unshare", "--net", "--uts")
_SLURM_COMMANDS = ("sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo")
# A job in `urgent` takes the node from those in the other two partitions. Slurm requeues the
# ones in `low` by itself, and gives those in `grace` notice before it cancels them.
_SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=600
MessageTimeout=100
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 PreemptMode=REQUEUE
PartitionName=grace Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@contextmanager
def slurm_cluster():
    """The environment variables under which Slurm's commands reach a new cluster."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged", *_SLURM_COMMANDS))):
        pytest.skip("Slurm is not installed")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        inside = stack.enter_context(loopback_only(folder))
        (folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        for program in _SLURM_COMMANDS:
            line = " ".join(["exec", *inside, shutil.which(program), '"$@"'])
            (folder / program).write_text(f"#!/bin/sh\n{line}\n")
            (folder / program).chmod(0o755)
        settings = {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": f"{folder}:{os.environ['PATH']}"}
        environment = {**os.environ, **settings}

        def ask(program, *arguments):
            command = [folder / program, *arguments]
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        for command, ready in (
            (["munged", "--foreground", "--force", *munge], (folder / "munge.socket").exists),
            (["slurmctld", "-D"], lambda: "is UP" in ask("scontrol", "ping")),
            (["slurmd", "-D"], lambda: "idle" in ask("sinfo", "--noheader")),
        ):
            log = folder / f"{command[0]}.log"
            stack.enter_context(daemon([*inside, *command], log, ready, env=environment))
        try:
            yield settings
        finally:
            ask("scancel", "--signal=KILL", "--user=root")
            wait_until(lambda: not ask("squeue", "--noheader"), "the queue to empty")
