"""Run by torchrun for test_frameworks.py. The second rank loads slowly."""

import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DistributedSampler

from tests.data.sources import numbered
from torchkiln.data import EchoLoader


def train(loader, epochs):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer, steps, factors = torch.optim.SGD(model.parameters(), 1e-3), [], []
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            model(x).mean().backward()
            optimizer.step()
            steps.append(y.tolist())
            factors.append(loader.stats.factor)
    return {"steps": steps, "factors": factors, "weights": model.module.weight.tolist()}


def main():
    accelerator = Accelerator(cpu=True)
    delay = 0.015 * dist.get_rank()
    sharded = numbered(160, delay=delay, sampler=DistributedSampler(range(160)))
    found = {
        "fixed": train(EchoLoader(sharded, 2), 1),
        "auto": train(EchoLoader(sharded, "auto", max_factor=2.5), 4),
        "accelerate": train(EchoLoader(accelerator.prepare(numbered(160, 4, delay, shuffle=True)), "auto"), 4),
    }
    with warnings.catch_warnings(record=True) as caught:
        list(accelerator.prepare(EchoLoader(numbered())))
    found["warning"] = " ".join(str(each.message) for each in caught)
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
