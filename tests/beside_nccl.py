"""An NCCL job with Yali sub-groups, for four ranks under torchrun. Each rank empties its cache when it pleases."""

import copy
import os
import random
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import yali_torch

STEPS, WIDTH, ROWS = 200, 256, 4096


def train(model, batches, between=lambda: None):
    optimizer, losses = torch.optim.SGD(model.parameters(), 4), []
    for step in range(STEPS):
        batch = batches[step % len(batches)]
        optimizer.zero_grad()
        between()
        loss = (model(batch) - batch).square().mean()
        between()
        loss.backward()
        between()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl", timeout=timedelta(seconds=60))
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"), backend_override={"tp": "yali"})
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Tanh(), torch.nn.Linear(2 * WIDTH, WIDTH)]
    model = torch.nn.Sequential(*(torch.nn.Sequential(*copy.deepcopy(layers)) for _ in range(2))).cuda()
    batches = torch.randn(4, 2, ROWS, WIDTH).cuda()
    expected = train(copy.deepcopy(model), batches)
    for block in model:
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    whims = random.Random(dist.get_rank())
    losses = train(
        model, batches[:, mesh.get_local_rank("dp")], lambda: whims.random() < 0.05 and torch.cuda.empty_cache()
    )
    dist.all_reduce(losses, dist.ReduceOp.AVG, mesh.get_group("dp"))
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    cuda = yali_torch.info(mesh.get_group("tp"))["cuda"]
    assert losses[-1] < losses[0] / 2 and (cuda["calls"]["direct"] > 0 or cuda["path"] == "host"), (losses, cuda)
    print("trained", cuda["calls"], flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
