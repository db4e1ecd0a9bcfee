"""Samples text on all ranks and scores it on one, as reinforcement learning does, with the same log-probabilities.

    torchrun --nproc-per-node 4 examples/sample_and_score.py [--model NAME_OR_FOLDER] [--as-usual]

The sampler is tensor-parallel, and decodes a padded batch token by token. The scorer reads each whole text alone, under
autograd. Without --model it is a small Llama with random weights. It needs Hugging Face's transformers.
"""

import argparse
import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import yali_torch

PROMPTS = [[11, 12, 13, 14, 15], [21, 22], [31, 32, 33]]


def save_random_llama(folder: str) -> None:
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8, "vocab_size": 1024}
    config = AutoConfig.for_model("llama", num_hidden_layers=2, eos_token_id=None, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def sample(model: Any, count: int) -> tuple[Tensor, Tensor]:
    """Each prompt's new tokens, and their log-probabilities."""
    longest = max(map(len, PROMPTS))
    batch = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in PROMPTS], device=model.device)
    torch.manual_seed(0)  # every rank must draw the same tokens
    options = {"do_sample": True, "max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    drawn = model.generate(batch, attention_mask=batch != 0, eos_token_id=None, **options)
    tokens = drawn.sequences[:, longest:]
    return tokens, log_probabilities(torch.stack(drawn.logits, dim=1), tokens)


def score(model: Any, prompt: list[int], tokens: Tensor) -> Tensor:
    text = torch.cat([tokens.new_tensor(prompt), tokens])
    return log_probabilities(model(text[None]).logits[0, len(prompt) - 1 : -1], tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a Llama or a Qwen")
    parser.add_argument("--tokens", type=int, default=16, help="how many to sample for each prompt")
    parser.add_argument("--as-usual", action="store_true", help="leave make_invariant out")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if gpus := torch.cuda.device_count():  # transformers takes this for the GPU, and ranks may share one
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

    with tempfile.TemporaryDirectory() as folder:
        if arguments.model is None:
            torch.manual_seed(0)
            save_random_llama(folder)
        dist.init_process_group("yali")

        def load(**options: Any) -> Any:
            model = AutoModelForCausalLM.from_pretrained(arguments.model or folder, dtype=torch.bfloat16, **options)
            return model if arguments.as_usual else yali_torch.make_invariant(model)

        tokens, sampled = sample(load(distributed_config={"tp_size": dist.get_world_size()}), arguments.tokens)
        if dist.get_rank() == 0:
            scorer = load().to(tokens.device)
            scored = torch.stack([score(scorer, *pair) for pair in zip(PROMPTS, tokens, strict=True)]).detach()
            print(f"sampled {tokens.numel()} tokens on {dist.get_world_size()} ranks, and scored them on 1")
            print(f"the log-probabilities differ by at most {float((scored - sampled).abs().max()):g}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
