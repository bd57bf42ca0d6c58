import os
import subprocess
import sys

import torch

# Each process has its own constant gradient and clock rate, and only rank 1 uses `partial`.
SCRIPT = """
import itertools, os, sys
from pathlib import Path
from types import SimpleNamespace
import torch
from rtparse.training import loop

rank, directory, samples, saves = int(os.environ["RANK"]), Path(sys.argv[1]), [], []
net = torch.nn.ParameterDict({name: torch.zeros(2) for name in ("shared", "partial")})

def generate_batches(rng):
    return (torch.tensor(rng.random()) for _ in itertools.count())

def compute_losses(batch, progress):
    samples.append(batch.item())
    loss = net["shared"] @ torch.tensor([(1.0, -2.0), (0.0, 1.0)][rank])
    return {"loss": loss + net["partial"].sum() if rank else loss}

loop.time = SimpleNamespace(monotonic=itertools.count(step=(10, 1)[rank]).__next__)
config = loop.TrainingConfig(output_directory=directory, minutes=0.5)
record_save = lambda *args: saves.append(args[2])
loop.train_network(net, generate_batches, compute_losses, config, record_save)
gradients = {name: parameter.grad for name, parameter in net.items()}
torch.save((net.state_dict(), gradients, samples, saves), directory / f"{rank}.pt")
"""


def test_processes_average_the_gradients_of_different_batches(tmp_path):
    (script_path := tmp_path / "train.py").write_text(SCRIPT)
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, script_path, tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=300)
    weights, gradients, samples, saves = zip(
        *(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert gradients[0]["shared"].tolist() == [0.5, -0.5]
    assert gradients[0]["partial"].tolist() == [0.5, 0.5]
    assert len(samples[0]) == len(samples[1]) == 3
    assert set(samples[0]).isdisjoint(samples[1])
    assert [notes["pictures"] for notes in saves[0]] == [2 * 16 * 3]
    assert saves[1] == []
