"""What a checkpoint's config says, before any weight is touched."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from samebits.checkpoints.source import Checkpoint
from samebits.errors import CheckpointError, SamebitsError, check_integer, first_line
from samebits.models.families import families
from samebits.models.family import Config, Family
from samebits.models.rotary import check_nothing_dropped
from samebits.spec import ModelSpec

MAX_LAYERS, MAX_EXPERTS = 1024, 2**17

# Options that change the maths in some model or engine, with the values that change nothing. Unless a family reads
# such an option, any other value is refused: `transformers` would ignore it, and its author meant something by it.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["alibi", "use_alibi", "rope_interleaved", "rope_interleave", "rope_traditional"], (False,)),
    **dict.fromkeys(["use_mrope", "use_dynamic_ntk", "use_logn_attn", "use_qk_norm", "qk_layernorm"], (False,)),
    **dict.fromkeys(["is_encoder_decoder", "add_cross_attention", "use_bidirectional_attention"], (False,)),
    **dict.fromkeys(["use_parallel_residual", "attention_bias", "mlp_bias", "lm_head_bias"], (False,)),
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"], (1,)),
    **dict.fromkeys(["routed_scaling_factor", "interpolate_factor", "rotary_scaling_factor"], (1,)),
    **dict.fromkeys(["scale_emb", "rope_ratio"], (1,)),
    **dict.fromkeys(["shared_intermediate_size", "shared_expert_intermediate_size", "n_shared_experts"], (0,)),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "swiglu_limit"], ()),
    **dict.fromkeys(["attention_multiplier", "query_pre_attn_scalar", "scale_depth", "no_rope_layers"], ()),
    **dict.fromkeys(["attention_chunk_size", "dual_chunk_attention_config", "per_layer_config"], ({},)),
    **dict.fromkeys(["rope_scaling", "rope_parameters", "sliding_window", "layer_types"], ()),
    **dict.fromkeys(["interleaved_sliding_window", "sliding_window_pattern"], ()),
    "position_embedding_type": ("rope", "rotary", "absolute"),
    "norm_topk_prob": (True,),
    "is_causal": (True,),
    "scoring_func": ("softmax",),
}
_QUANTISED = ("quantization_config", "quantization", "compression_config")


@dataclass(frozen=True)
class Description:
    family: Family
    spec: ModelSpec
    end_ids: frozenset[int]
    config: Config


class _Watched:
    """A config that notes which options are read."""

    def __init__(self, config: Config) -> None:
        self._config, self.options_read = config, set[str]()

    def __getattr__(self, option: str) -> Any:
        self.options_read.add(option)
        return getattr(self._config, option)


def describe(checkpoint: Checkpoint) -> Description:
    raw, model_type = checkpoint.config, checkpoint.config.get("model_type")
    family = families().get(str(model_type))
    if family is None:
        raise CheckpointError(
            f"{checkpoint.name} has the model_type {model_type!r:.80}, which is not supported; "
            f"the supported families are {', '.join(sorted(families()))}"
        )
    try:
        _check_raw(raw, family)
        config = family.config(raw)
        spec = family.spec(watched := _Watched(config))
        _check_sizes(spec)
        _check_unread(raw, watched.options_read, spec)
        check_nothing_dropped(raw, config)
        end_ids = _ids(config.eos_token_id) | _ids(checkpoint.generation_config.get("eos_token_id"))
    except SamebitsError as error:
        raise CheckpointError(f"{checkpoint.name}: {error}") from None
    except Exception as error:  # transformers validates configs with exceptions of many kinds
        raise CheckpointError(f"{checkpoint.name}: the config is not valid: {first_line(error)}") from None
    # A window that spans the whole context hides nothing.
    layers = tuple(replace(one, window=None) if (one.window or 0) >= spec.max_length else one for one in spec.layers)
    known_ids = frozenset(token for token in end_ids if 0 <= token < spec.vocab_size)
    return Description(family, replace(spec, layers=layers), known_ids, config)


def _check_raw(raw: Mapping[str, Any], family: Family) -> None:
    for option in _QUANTISED:
        if raw.get(option):
            raise CheckpointError(f"quantised checkpoints are not implemented ({option}={raw[option]!r:.80})")
    for option, implemented in family.fixed.items():
        _refuse_unless(raw, option, (implemented,))
    for option in ("rope_scaling", "rope_parameters"):
        if not isinstance(raw.get(option) or {}, Mapping):
            raise CheckpointError(f"{option} must be a JSON object, not {raw[option]!r:.80}")
    for option in ("num_hidden_layers", "n_layer"):  # before anything makes a list this long
        if option in raw:
            check_integer(option, raw[option], 1, MAX_LAYERS)


def _check_unread(raw: Mapping[str, Any], read: Collection[str], spec: ModelSpec) -> None:
    harmless = {"rope_scaling"} if "rope_parameters" in read else set()  # an older spelling
    window = raw.get("sliding_window")
    if raw.get("use_sliding_window") is False or (isinstance(window, int) and window >= spec.max_length):
        harmless.add("sliding_window")
    if raw.get("layer_types") == ["sliding_attention" if one.window else "full_attention" for one in spec.layers]:
        harmless.add("layer_types")
    if not any(one.router for one in spec.layers):
        harmless.add("norm_topk_prob")
    for option, role in {"attention_bias": "q", "mlp_bias": "down", "lm_head_bias": "head"}.items():
        if role in spec.biases:
            harmless.add(option)
    for option, neutral in _NEUTRAL.items():
        if option not in read and option not in harmless:
            _refuse_unless(raw, option, neutral)


def _refuse_unless(raw: Mapping[str, Any], option: str, accepted: tuple[Any, ...]) -> None:
    if raw.get(option) not in (None, *accepted):
        raise CheckpointError(
            f"the config option {option}={raw[option]!r:.80} is not implemented for {raw['model_type']}"
        )


def _ids(value: Any) -> set[int]:
    ids = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise CheckpointError(f"eos_token_id must be an integer or a list of them, not {value!r:.80}")
    return set(ids)


def _check_sizes(spec: ModelSpec) -> None:
    sizes = {name: getattr(spec, name) for name in ("vocab_size", "hidden_size", "heads", "kv_heads", "head_size")}
    sizes |= {"the number of layers": len(spec.layers), "the context length": spec.max_length}
    for layer in set(spec.layers):
        sizes["the feed-forward size"] = min(layer.inner_size, sizes.get("the feed-forward size", 1))
        if layer.window is not None and layer.window < 1:
            raise CheckpointError(f"the sliding window must be positive, not {layer.window}")
        if layer.router and not 0 < layer.router.top_k <= layer.router.experts <= 65536:
            raise CheckpointError(f"cannot route to {layer.router.top_k} of {layer.router.experts} experts")
        if layer.router and not 0 <= layer.router.margin < math.inf:
            raise CheckpointError("the router's jitter must be a finite number, at least 0")
        if layer.shared_size:
            sizes["the shared expert's size"] = layer.shared_size
    if (experts := sum(layer.router.experts for layer in spec.layers if layer.router)) > MAX_EXPERTS:
        raise CheckpointError(f"its layers have {experts:,} experts in all, and the limit is {MAX_EXPERTS:,}")
    for name, size in sizes.items():
        if not 0 < size <= 2**24:
            raise CheckpointError(f"{name} must be from 1 to {2**24:,}, not {size}")
    if spec.heads % spec.kv_heads:
        raise CheckpointError(f"{spec.heads} attention heads cannot share {spec.kv_heads} KV heads evenly")
    for name in ("attention_scale", "norm_eps", "embedding_scale", "residual_scale", "logit_scale"):
        if not isinstance(value := getattr(spec, name), int | float) or not math.isfinite(value):
            raise CheckpointError(f"{name} must be a finite number, not {value}")
    if spec.norm_eps < 0:
        raise CheckpointError(f"norm_eps must be at least 0, not {spec.norm_eps}")
