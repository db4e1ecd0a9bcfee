"""Trains the transformer of train_ddp.py with its parameters sharded by FSDP2, over Yali.

    torchrun --nproc-per-node 4 examples/train_fsdp2.py [--data FILE] [--bfloat16]

In float32 the loss follows that of train_ddp.py.
"""

import argparse

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from train_ddp import Transformer, make_parser, train


def shard(model: Transformer, arguments: argparse.Namespace) -> nn.Module:
    mesh = init_device_mesh(arguments.device, (torch.distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if arguments.bfloat16 else None)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--bfloat16", action="store_true", help="compute and communicate in bfloat16")
    train(parser, shard)
