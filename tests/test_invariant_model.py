"""make_invariant on Hugging Face's models. They run on the GPU if there is one, since transformers puts them there."""

import importlib.util
import re

import pytest
import torch
from programs import ROOT, torchrun
from test_invariant_linear import PATIENCE, same_bits

import yali_torch

pytestmark = pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
SIZES = [8, 4, 2, 1] if DEVICE == "cuda" else [4, 2, 1]  # most first, so that all import transformers at once
# A GPU's prompts span several blocks of keys.
WIDTH, LENGTH, VOCABULARY = (2048, 150, 1000) if DEVICE == "cuda" else (128, 13, 104)
MODELS = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": LENGTH // 2, "max_window_layers": 1},
    "qwen3": {"head_dim": WIDTH // 16},
}


def build(kind, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH * 3 // 2,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
    }
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 8, "initializer_range": WIDTH**-0.5}
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | MODELS.get(kind, {}) | options))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # or biases would be zero, and the norms' weights one
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def load(folder, size, dtype):
    from transformers import AutoModelForCausalLM

    options = {"distributed_config": {"tp_size": size, "tp_plan": "auto"}} if size > 1 else {}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).to(DEVICE)


def texts():
    return torch.randint(VOCABULARY, (32, LENGTH + 5), generator=torch.Generator().manual_seed(0)).to(DEVICE)


@torch.no_grad()
def logits_in_each_way(model):
    """Of one prompt."""
    batch = texts()
    prompt, mask = batch[7:8, 3 : 3 + LENGTH], torch.ones_like(batch)
    mask[7, :3] = mask[7, -2:] = mask[9, :-1] = 0
    first = model(prompt[:, :-3])
    steps = [model(prompt[:, at, None], past_key_values=first.past_key_values).logits for at in (-3, -2, -1)]
    positions = torch.cat([torch.arange(3), torch.arange(LENGTH)]).to(DEVICE)[None]
    ways = {
        "alone": model(prompt).logits[0],
        "in a batch of 32": model(batch, attention_mask=mask).logits[7, 3:-2],
        "token by token": torch.cat([first.logits, *steps], dim=1)[0],
        "packed": model(batch[7:8, :-2], position_ids=positions, use_cache=False).logits[0, 3:],
    }
    return {way: logits.float().cpu().numpy() for way, logits in ways.items()}


def _save(rank, size, device, kind, folder):
    build(kind).save_pretrained(folder)  # only rank 0 writes


def _logits(rank, size, device, folder, dtype):
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles a kernel for each shape
    model = load(folder, size, dtype)
    return logits_in_each_way(model), logits_in_each_way(yali_torch.make_invariant(model))


@torch.no_grad()
def _exact_logits(rank, size, device, folder, dtype):
    model = load(folder, 1, dtype).double()
    return model(texts()[7:8, 3 : 3 + LENGTH]).logits[0].cpu().numpy()


def run(ranks, size, body, *arguments):
    environment = [{"LOCAL_RANK": str(rank % max(1, torch.cuda.device_count()))} for rank in range(size)]
    return ranks.run(size, body, DEVICE, *arguments, timeout=PATIENCE, environment=environment)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("llama", torch.bfloat16), ("qwen3", torch.bfloat16), ("qwen2", torch.float16), ("llama", torch.float32)],
)
def test_logits_depend_on_neither_the_ranks_nor_the_batch(ranks, tmp_path, kind, dtype):
    run(ranks, SIZES[0], _save, kind, tmp_path)
    results = {size: run(ranks, size, _logits, tmp_path, dtype) for size in SIZES}
    usual, invariant = (ways["alone"] for ways in results[1][0])
    (exact,) = run(ranks, 1, _exact_logits, tmp_path, dtype)
    assert abs(invariant - exact).mean() < 1.25 * abs(usual - exact).mean()
    for size, of_ranks in results.items():
        for _, ways in of_ranks:
            assert [way for way, logits in ways.items() if logits.tobytes() != invariant.tobytes()] == [], size
        without_the_call = of_ranks[0][0]
        assert (without_the_call["in a batch of 32"] != usual).any()
        assert size == 1 or (without_the_call["alone"] != usual).any()


def _gradients(rank, size, device, folder):
    batch, mask = texts()[:2], torch.ones_like(texts()[:2])
    mask[1, :4] = 0
    labels = batch.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    usual, invariant = load(folder, 1, torch.float32), yali_torch.make_invariant(load(folder, size, torch.float32))
    outputs = [model.train()(batch, attention_mask=mask, labels=labels) for model in (usual, invariant)]
    with torch.no_grad():
        assert same_bits(outputs[1].logits, invariant(batch, attention_mask=mask).logits)
    for output in outputs:
        output.loss.backward()
    for (name, own), whole in zip(invariant.named_parameters(), usual.parameters(), strict=True):
        grad = own.grad.full_tensor() if hasattr(own.grad, "full_tensor") else own.grad
        assert (grad - whole.grad).norm() < 1e-4 * whole.grad.norm(), name


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_autograd_keeps_the_bits_and_gives_the_usual_gradients(ranks, tmp_path, kind):
    run(ranks, 1, _save, kind, tmp_path)
    run(ranks, 2, _gradients, tmp_path)


def _compiled(rank, size, device, folder):
    model, batch = yali_torch.make_invariant(load(folder, size, torch.bfloat16)), texts()[:2]
    with torch.no_grad():
        eager = model(batch).logits
        assert same_bits(torch.compile(model, fullgraph=True)(batch, use_cache=False).logits, eager)
        if device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                replayed = model(batch).logits
            graph.replay()
            assert same_bits(replayed, eager)


def test_compiled_and_replayed_logits_are_the_eager_ones(ranks, tmp_path):
    run(ranks, 1, _save, "llama", tmp_path)
    run(ranks, 2 if DEVICE == "cuda" else 1, _compiled, tmp_path)  # each rank compiles for itself


def _refusals(rank, size, device):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for kind, options, match in [
        ("phi", {}, "this is a phi"),
        ("llama", {"hidden_act": "gelu"}, "layers.0.mlp.act_fn .* no invariant GELU"),
        ("llama", {"intermediate_size": 100}, "layers.0.mlp.down_proj .* 100 input features"),
        ("llama", {"rope_parameters": dynamic}, "longest sequence"),
    ]:
        model = build(kind, **options)
        with pytest.raises(ValueError, match=match):
            yali_torch.make_invariant(model)
        assert model.config._attn_implementation == "sdpa"
        assert not any("forward" in vars(module) for module in model.modules())
    model = yali_torch.make_invariant(yali_torch.make_invariant(build("llama", attention_dropout=0.1)))
    with pytest.raises(ValueError, match="dropout"):
        model.train()(texts())


def test_a_model_that_cannot_keep_the_promise_is_refused_and_left_alone(ranks):
    run(ranks, 1, _refusals)


def test_the_example_scores_what_it_sampled_exactly():
    result = torchrun(4 if DEVICE == "cuda" else 2, ROOT / "examples/sample_and_score.py", "--tokens", 6)
    assert re.search(r"differ by at most 0$", result.stdout, re.MULTILINE), result.stdout
