"""Puts the invariant layers into a Hugging Face model."""

import functools
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from yali_torch._invariant import layers, styles

MODEL_TYPES = ("llama", "qwen2", "qwen3")
ATTENTION = "yali_invariant"
# What transformers' styles do with a linear layer's output.
LAYOUTS: dict[str, Placement] = {"colwise": Shard(-1)} | dict.fromkeys(
    ["colwise_gather_output", "colwise_rep", "rowwise", "rowwise_rep", "rowwise_split_input"], Replicate()
)
HARMLESS = (nn.Embedding, nn.Identity, nn.Dropout, nn.ModuleDict, nn.ParameterDict)

Model = TypeVar("Model", bound=nn.Module)
Keywords = dict[str, Any]


def _norm(module: Any, x: Tensor) -> Tensor:
    weight: Tensor = module.weight
    return weight * layers.normalise(x, module.variance_epsilon)


def _rotary(module: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    both: Tensor = layers.rotations(position_ids, module.inv_freq.to(x.device), module.attention_scaling, x.dtype)
    return both.unbind()


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    *,
    scaling: float,
    dropout: float,
    **_: Any,
) -> tuple[Tensor, None]:
    if dropout != 0:
        raise ValueError("yali: attention with dropout cannot be invariant. Set attention_dropout=0, or call eval()")
    return layers.attend(query, key, value, mask, scaling), None


def _mask(**arguments: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    return sdpa_mask(**{**arguments, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def _round_rotations(module: nn.Module, arguments: tuple[Any, ...], keywords: Keywords) -> tuple[Any, Keywords]:
    if torch.compiler.is_compiling():
        keywords["position_embeddings"] = tuple(
            one.as_subclass(layers.Factor) for one in keywords["position_embeddings"]
        )
    return arguments, keywords


def _skip_padding(module: nn.Module, arguments: tuple[Any, ...], keywords: Keywords) -> tuple[Any, Keywords]:
    """Left to itself, a model counts positions from the start of the padding."""
    given = dict(zip(("input_ids", "attention_mask", "position_ids"), arguments, strict=False)) | keywords
    mask, tokens = given.get("attention_mask"), given.get("input_ids")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    has_padding = isinstance(mask, Tensor) and mask.dim() == 2
    if has_padding and tokens is not None and given.get("position_ids") is None and len(arguments) < 3:
        caches = [given[name] for name in ("cache", "past_key_values") if given.get(name) is not None]
        positions = torch.arange(tokens.shape[1], device=tokens.device) + (caches[0].get_seq_length() if caches else 0)
        keywords["position_ids"] = positions - given["attention_mask"].to(tokens.device).int().argmax(1, keepdim=True)
    return arguments, keywords


def _silu(module: nn.Module, x: Tensor) -> Tensor:
    return layers.silu(x)


def _layout_in_plan(model: Any, name: str) -> Placement:
    plan = [style for pattern, style in (model.tp_plan or {}).items() if fnmatchcase(name, f"*{pattern}")]
    if not plan or plan[0] not in LAYOUTS:
        raise ValueError(f"its style in tp_plan is {plan}, and not one of {', '.join(LAYOUTS)}")
    return LAYOUTS[plan[0]]


def _forward_for(model: Any, name: str, module: Any) -> Callable[..., Any] | None:
    """None if the module's own will do."""
    kind, replaced = type(module).__name__, vars(module).get("forward")
    if getattr(replaced, "func", None) in (styles.forward, _norm, _rotary, _silu):
        return None
    if isinstance(module, nn.Linear):
        weight = module.weight
        is_row_parallel = isinstance(weight, DTensor) and weight.placements[-1] == Shard(1)
        styles.check_linear(module, cast(DTensor, weight).device_mesh.shape[-1] if is_row_parallel else 1)
        if replaced is not None and isinstance(weight, DTensor):  # by transformers' tensor parallelism
            return functools.partial(styles.forward, module, _layout_in_plan(model, name))
        forward: Callable[..., Any] = functools.partial(styles.forward, module, None)
    elif kind.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
        forward = functools.partial(_norm, module)
    elif kind.endswith("RotaryEmbedding"):
        if "dynamic" in module.rope_type or module.rope_type == "longrope":
            raise ValueError(f"{module.rope_type} RoPE depends on the longest sequence in the batch")
        forward = functools.partial(_rotary, module)
    elif kind in ("SiLU", "SiLUActivation"):
        forward = functools.partial(_silu, module)
    elif isinstance(module, HARMLESS) or any(True for _ in module.children()):
        return None
    else:
        raise ValueError(f"there is no invariant {kind}")
    if replaced is not None:
        raise ValueError("something has replaced its forward, as offloading and sequence parallelism do")
    return forward


def make_invariant(model: Model) -> Model:
    """Makes a Llama's or a Qwen's logits independent of the batch and of tensor parallelism, in place.

    Call it once the model has been loaded and split. A model that is refused is left as it was.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    given: Any = model
    if (kind := getattr(getattr(model, "config", None), "model_type", type(model).__name__)) not in MODEL_TYPES:
        raise ValueError(f"yali: make_invariant takes Hugging Face's {', '.join(MODEL_TYPES)}, and this is a {kind}")
    forwards = {}
    for name, module in model.named_modules():
        try:
            forwards[module] = _forward_for(given, name, module)
        except ValueError as error:
            raise ValueError(f"yali: {name} cannot be made invariant: {str(error).removeprefix('yali: ')}") from None

    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, _mask)
    given.set_attn_implementation(ATTENTION)
    for module, forward in forwards.items():
        if forward is not None:
            module.forward = forward
        hook = (
            _skip_padding if hasattr(module, "rotary_emb") else _round_rotations if hasattr(module, "o_proj") else None
        )
        if hook is not None and hook not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(hook, with_kwargs=True)
    return model
