"""PyTorch's ways of training on several ranks, each against the same steps in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

STEPS, BATCH, WIDTH = 10, 24, 14
FLOAT32 = {"rtol": 1e-4, "atol": 1e-5}
# Ten steps move the weights by about 0.1, and a gradient in 16 bits is off by up to a hundredth.
NARROW = {"rtol": 0, "atol": 4e-3}

loss_of = nn.functional.mse_loss


def make_model(device, middle=nn.Identity):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, 32), middle(), nn.Tanh(), nn.Linear(32, WIDTH)) for _ in range(4))
    return nn.Sequential(*blocks).to(device)


def batch_of(step, device):
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step)).to(device)
    return inputs, 2 * inputs.roll(1, 1) + 1


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def train(model, device, share=0, shares=1, optimizer=None, steps=range(STEPS)):
    optimizer = optimizer or sgd(model.parameters())
    for step in steps:
        inputs, targets = (tensor[share::shares] for tensor in batch_of(step, device))
        optimizer.zero_grad()
        loss_of(model(inputs).float(), targets).backward()
        optimizer.step()
    return model


def weights(model):
    return [(weight.full_tensor() if isinstance(weight, DTensor) else weight).detach() for weight in model.parameters()]


def assert_trained(model, device, tolerance=FLOAT32):
    assert_close(weights(model), weights(train(make_model(device), device)), **tolerance)


def _ddp(rank, size, device):
    assert_trained(train(DDP(make_model(device), bucket_cap_mb=0.002), device, rank, size), device)


def _ddp_hooks(rank, size, device):
    # At full rank PowerSGD loses nothing, and its hook chains three reductions through futures.
    lossless = powerSGD_hook.PowerSGDState(None, WIDTH, start_powerSGD_iter=2, min_compression_rate=0)
    hooks = [
        (None, default_hooks.allreduce_hook, FLOAT32),
        (None, default_hooks.fp16_compress_hook, NARROW),
        (lossless, powerSGD_hook.powerSGD_hook, NARROW),
    ]
    # PyTorch's PowerSGD asks for CUDA's device whenever there is one.
    for state, hook, tolerance in hooks[: 2 if device == "cpu" and torch.cuda.is_available() else 3]:
        model = DDP(make_model(device))
        model.register_comm_hook(state, hook)
        assert_trained(train(model, device, rank, size), device, tolerance)


class Choosy(nn.Module):
    """Uses one of its blocks, and looks up a sparse embedding."""

    def __init__(self, device):
        super().__init__()
        self.blocks = make_model(device)
        self.table = nn.Embedding(50, WIDTH, sparse=True).to(device)

    def forward(self, inputs, choice):
        return self.blocks[choice](inputs + self.table((inputs[:, 0] * 4).long() + 25))


def _ddp_unused_and_sparse(rank, size, device):
    ours, alone = DDP(Choosy(device), find_unused_parameters=True), Choosy(device)
    for model, shares in ((ours, [rank]), (alone, range(size))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(STEPS):
            optimizer.zero_grad()
            for share in shares:
                inputs, targets = (tensor[share::size] for tensor in batch_of(step, device))
                (loss_of(model(inputs, (step + share) % 3), targets) / len(shares)).backward()
            optimizer.step()
    assert_close(weights(ours), weights(alone), **FLOAT32)


def _ddp_join(rank, size, device):
    model = DDP(make_model(device))
    with model.join(divide_by_initial_world_size=False):
        train(model, device, steps=range(STEPS if rank == 1 else 3))
    assert_trained(model, device)


def _sync_batch_norm(rank, size, device):
    alone = make_model(device, lambda: nn.BatchNorm1d(32))
    ours = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)))
    assert_close(train(ours, device, rank, size).module.state_dict(), train(alone, device).state_dict(), **FLOAT32)


def _zero(rank, size, device):
    model = DDP(make_model(device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.5)
    assert_trained(train(model, device, rank, size, optimizer), device)
    optimizer.consolidate_state_dict(0)
    assert rank != 0 or len(optimizer.state_dict()["state"]) == len(weights(model))


def _fsdp1(rank, size, device):
    for dtype, tolerance in ((None, FLOAT32), (torch.bfloat16, NARROW)):
        model = fsdp.FullyShardedDataParallel(
            make_model(device),
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
            mixed_precision=fsdp.MixedPrecision(param_dtype=dtype, reduce_dtype=dtype),
            device_id=torch.empty(0, device=device).device,
            use_orig_params=True,
        )
        with fsdp.FullyShardedDataParallel.summon_full_params(train(model, device, rank, size)):
            assert_trained(model, device, tolerance)


def shard(model, mesh, dtype=None):
    for module in (*model, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype, dtype))
    return model


def _fsdp2(rank, size, device):
    mesh = init_device_mesh(device, (size,))
    for dtype, tolerance in ((None, FLOAT32), (torch.bfloat16, NARROW)):
        assert_trained(train(shard(make_model(device), mesh, dtype), device, rank, size), device, tolerance)


def split_layers(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()})
    return model


def _tensor_parallel(rank, size, device):
    assert_trained(train(split_layers(make_model(device), init_device_mesh(device, (size,))), device), device)


def _fsdp_with_tensor_parallel(rank, size, device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "tensor"))
    model = shard(split_layers(make_model(device), mesh["tensor"]), mesh["data"])
    assert_trained(train(model, device, mesh["data"].get_local_rank(), 2), device)


def _pipeline(rank, size, device):
    block = make_model(device)[rank]
    schedule = Schedule1F1B(PipelineStage(block, rank, size, next(block.parameters()).device), 6, loss_of)
    optimizer = sgd(block.parameters())
    for step in range(STEPS):
        inputs, targets = batch_of(step, device)
        optimizer.zero_grad()
        schedule.step(*([inputs] if rank == 0 else []), target=targets if rank == size - 1 else None)
        optimizer.step()
    assert_close(weights(block), weights(train(make_model(device), device)[rank]), **FLOAT32)


def _checkpoint(rank, size, device, folder):
    def start(mesh):
        model = shard(make_model(device), mesh)
        return model, sgd(model.parameters())

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model, optimizer = start(init_device_mesh(device, (size,)))
    train(model, device, rank, size, optimizer, range(4))
    checkpoint.save(state_of(model, optimizer), checkpoint_id=folder / "now")
    checkpoint.async_save(state_of(model, optimizer), checkpoint_id=folder / "meanwhile").result()
    for name in ("now", "meanwhile"):
        model, optimizer = start(init_device_mesh(device, (2, 2), mesh_dim_names=("copies", "shards")))
        checkpoint.load(state := state_of(model, optimizer), checkpoint_id=folder / name)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert_trained(train(model, device, rank, size, optimizer, range(4, STEPS)), device)


def _compiled(rank, size, device):
    def mix(values):
        group = dist.group.WORLD
        total = functional.all_reduce(values * 2, "sum", group)
        everyone = functional.all_gather_tensor(values + 1, 0, group)
        share = functional.reduce_scatter_tensor(values * 3, "avg", 0, group)
        return total + 1, everyone - 1, share / 3, functional.all_to_all_single(values, None, None, group) * 1

    inputs = torch.stack([batch_of(peer, device)[0] for peer in range(size)])
    mine = slice(rank * BATCH // size, (rank + 1) * BATCH // size)
    expected = 2 * inputs.sum(0) + 1, inputs.flatten(0, 1), inputs.mean(0)[mine], inputs[:, mine].flatten(0, 1)
    assert_close(torch.compile(mix, fullgraph=True)(inputs[rank]), expected, **FLOAT32)


@pytest.mark.parametrize(
    "workload",
    [
        *(_ddp, _ddp_hooks, _ddp_unused_and_sparse, _ddp_join, _zero),
        *(_fsdp1, _fsdp2, _tensor_parallel, _fsdp_with_tensor_parallel, _pipeline),
    ],
)
def test_training_follows_one_process(ranks, device, workload):
    ranks.run(4, workload, device)


@pytest.mark.gpu  # PyTorch has it only there
def test_sync_batch_norm_follows_one_process(ranks):
    ranks.run(4, _sync_batch_norm, "cuda")


def test_training_resumes_from_a_checkpoint_in_another_layout(ranks, device, tmp_path):
    ranks.run(4, _checkpoint, device, tmp_path)


def test_functional_collectives_under_torch_compile(ranks, device):
    ranks.run(2, _compiled, device, timeout=120)
