"""Accelerate, the Hugging Face Trainer and Lightning, each with the one line that docs/pytorch.md gives for it."""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, store
from test_workloads import BATCH, STEPS, assert_trained, batch_of, loss_of, make_model, sgd
from torch.utils.data import DataLoader, TensorDataset


def dataset():
    inputs, targets = zip(*(batch_of(step, "cpu") for step in range(STEPS)), strict=True)
    return TensorDataset(torch.cat(inputs), torch.cat(targets))


def as_if_under_torchrun(rank, size, device):
    """Leaves no process group, and returns the store that stands in for torchrun's."""
    shared = store()
    dist.destroy_process_group()
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if rank == 0 else None
    if server:
        shared.set("port", str(server.port))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=shared.get("port").decode(), WORLD_SIZE=str(size))
    local_rank = torch.cuda.current_device() if device == "cuda" else rank  # the frameworks take it for the GPU
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(size), GROUP_RANK="0")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RUN_ID="test")
    return server


def _accelerate(rank, size, device, folder):
    from accelerate import Accelerator, InitProcessGroupKwargs

    if device == "cpu":
        dist.init_process_group("yali")
    handlers = [InitProcessGroupKwargs(backend="yali")] if device == "cuda" else []
    accelerator = Accelerator(cpu=device == "cpu", kwargs_handlers=handlers)
    model = make_model("cpu")
    model, optimizer, batches = accelerator.prepare(
        model, sgd(model.parameters()), DataLoader(dataset(), BATCH // size)
    )
    for inputs, targets in batches:
        optimizer.zero_grad()
        accelerator.backward(loss_of(model(inputs), targets))
        optimizer.step()
    assert accelerator.gather(torch.tensor([rank], device=accelerator.device)).tolist() == list(range(size))
    return model


class WithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = make_model("cpu")

    def forward(self, inputs, targets):
        return {"loss": loss_of(self.model(inputs), targets)}


def _trainer(rank, size, device, folder):
    from transformers import Trainer, TrainingArguments

    dist.init_process_group("yali")
    settings = {"num_train_epochs": 1, "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    settings |= {"use_cpu": device == "cpu", "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(folder, per_device_train_batch_size=BATCH // size, **settings)
    model = WithLoss()
    optimizer = sgd(model.parameters())
    constant = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    examples = [{"inputs": inputs, "targets": targets} for inputs, targets in dataset()]
    Trainer(model, arguments, train_dataset=examples, optimizers=(optimizer, constant)).train()
    return model


def _lightning(rank, size, device, folder):
    import pytorch_lightning as lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = WithLoss()

        def training_step(self, batch):
            return self.inner(*batch)["loss"]

        def configure_optimizers(self):
            return sgd(self.parameters())

    # Lightning gives each rank a GPU of its own unless it is handed the devices.
    gpus = torch.cuda.device_count()
    devices = [torch.device("cuda", peer % gpus) if device == "cuda" else torch.device("cpu") for peer in range(size)]
    strategy = lightning.strategies.DDPStrategy(process_group_backend="yali", parallel_devices=devices)
    settings = {"max_epochs": 1, "barebones": True, "use_distributed_sampler": False, "default_root_dir": folder}
    batches = DataLoader(dataset(), BATCH // size, sampler=range(rank, STEPS * BATCH, size))
    lightning.Trainer(strategy=strategy, **settings).fit(model := Module(), batches)
    return model


def _trains(rank, size, device, framework, folder):
    _server = as_if_under_torchrun(rank, size, device)
    model = framework(rank, size, device, folder)
    assert dist.get_backend() == "yali" and dist.get_world_size() == size
    assert_trained(model.to(device), device)
    dist.barrier()


@pytest.mark.parametrize(
    ("package", "framework"),
    [("accelerate", _accelerate), ("transformers", _trainer), ("pytorch_lightning", _lightning)],
)
def test_training_follows_one_process(device, package, framework, tmp_path):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    with Ranks() as fresh:  # each framework keeps state in the process
        fresh.run(2, _trains, device, framework, tmp_path)
