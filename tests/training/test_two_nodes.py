"""Two nodes under torchrun: two network namespaces, joined by one link and by nothing else."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from robust_transfer.experiment.prepare import prepare
from services import PATIENCE_SECONDS, loopback_only
from trouble import IN_SOURCE, assert_same, kill, runs_of, trapped, uri_of, weights
from two_ranks import tracked_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pictures")]
ADDRESSES = ("192.0.2.1", "192.0.2.2")
# The link goes first, so that no connection is closed. Rank 0 is then stuck in a collective, as
# it would be under NCCL.
LOSE_THE_NODE = f"os.system('ip link set cable down'); os.kill(os.getppid(), 9); {kill('SIGKILL')}"


@pytest.fixture
def nodes():
    """For each node, a working folder of its own and the prefix of its commands."""
    with ExitStack() as stack:
        folders = [Path(f"node{number}").resolve() for number in (0, 1)]
        for folder in folders:
            folder.mkdir()
        first, second = prefixes = [stack.enter_context(loopback_only(f)) for f in folders]
        other = second[-1].removeprefix("--target=")
        link = f"ip link add cable type veth peer name cable netns {other}"
        if subprocess.run([*first, *link.split()]).returncode:
            pytest.skip("this kernel cannot link two network namespaces")
        for inside, address in zip(prefixes, ADDRESSES, strict=True):
            subprocess.run([*inside, *f"ip address add {address}/30 dev cable".split()], check=True)
        yield list(zip(folders, prefixes, strict=True))


def on_both(nodes, *arguments, **environment):
    """Run a command on both nodes. Returns their exit codes and what they printed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    processes = []
    for _, inside in nodes:
        subprocess.run([*inside, "ip", "link", "set", "cable", "up"], check=True)
    try:
        for number, (folder, inside) in enumerate(nodes):
            place = [f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}"]
            with (folder / "log").open("w") as log:
                process = subprocess.Popen(
                    [*inside, *launcher, *place, "-m", "robust_transfer", "run", *arguments],
                    env={**os.environ, "GLOO_SOCKET_IFNAME": "cable", **environment},
                    cwd=folder,
                    stdout=log,
                    stderr=log,
                )
            processes.append(process)
        codes = [process.wait(PATIENCE_SECONDS) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    return codes, "".join((folder / "log").read_text() for folder, _ in nodes)


@pytest.mark.parametrize("pair", ["cpu"], indirect=True)
def test_a_lost_node_fails_the_run_and_it_resumes_exactly(nodes, pair, store):
    trainer = {"accelerator": "cpu", "num_nodes": 2, "checkpoint_seconds": 1e-9}
    arguments = trapped(Path.cwd(), experiment="nodes", baselines={}, trainer=trainer)
    uri = str(nodes[0][0] / "mlruns")

    codes, printed = on_both(nodes, *arguments, TRAP=f"{IN_SOURCE} 1 {LOSE_THE_NODE}")
    assert codes == [1, -9] and "error: Rank 1 of 2 died, or its node was lost." in printed, printed
    (run,) = runs_of(uri, "nodes")
    assert run.info.status == "FAILED" and "Rank 1 of 2 died" in run.data.tags["error"]

    codes, printed = on_both(nodes, "--resume", run.info.run_id)
    assert codes == [0, 0], printed
    assert not (nodes[1][0] / "mlruns").exists()  # only rank 0 saw the checkpoint
    config, plugins, shared = arguments[0], arguments[2:], uri_of(store)
    whole, _ = pair(lambda world: tracked_run(prepare(config, plugins=plugins), world, shared))
    assert_same(weights(run.info.run_id, uri), weights(whole.run_id, shared))
