"""Configs in the spellings and at the sizes of published models. The LongRoPE factors are stand-ins."""


def _config(model_type, vocab, hidden, inner, layers, heads, kv_heads, length, theta, **others):
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": length,
        "rope_theta": theta,
        "rope_scaling": None,
        "torch_dtype": "bfloat16",
        **others,
    }


def longrope(count):
    """From 1 to about 2.8 and about 64, as in Phi-3.5-mini."""
    short, long = ([round(top ** (i / (count - 1)), 4) for i in range(count)] for top in (2.84, 64.84))
    return {"type": "longrope", "short_factor": short, "long_factor": long}


_ORIGINAL = {"original_max_position_embeddings": 4096}
_UNUSED_WINDOW = {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 21}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
_MSCALES = {"short_mscale": 1.243163121016122, "long_mscale": 1.243163121016122}

PHI3_4K = _config(
    "phi3", 32064, 3072, 8192, 32, 32, 32, 4096, 10000.0, sliding_window=2047, attention_bias=False, **_ORIGINAL
)
PHI3_128K = PHI3_4K | {"max_position_embeddings": 131072, "sliding_window": 262144, "rope_scaling": longrope(48)}
MIXTRAL = _config("mixtral", 32000, 4096, 14336, 32, 32, 8, 32768, 1e6, num_local_experts=8, num_experts_per_tok=2)
_PHI4_MINI = PHI3_128K | {"vocab_size": 200064, "num_attention_heads": 24, "num_key_value_heads": 8}
_PHI4_MINI |= {"partial_rotary_factor": 0.75, "tie_word_embeddings": True, "interpolate_factor": 1, "mlp_bias": False}
_PHI_MOE = _config("phimoe", 32064, 4096, 6400, 32, 32, 8, 131072, 10000.0, sliding_window=131072, **_ORIGINAL)
_PHI_MOE |= {"attention_bias": True, "lm_head_bias": True, "rope_scaling": longrope(64) | _ORIGINAL | _MSCALES}
_QWEN3_MOE = _config("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960, 1e6, head_dim=128, num_experts=128)
_LLAMA = _config("llama", 128256, 4096, 14336, 32, 32, 8, 131072, 500000.0)

# name: (config, window, LongRoPE switch)
PUBLISHED = {
    "Llama-3.1-8B": (_LLAMA | {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}}, None, None),
    "Mistral-7B-v0.1": (_config("mistral", 32000, 4096, 14336, 32, 32, 8, 32768, 1e4, sliding_window=4096), 4096, None),
    "Mixtral-8x7B": (MIXTRAL, None, None),
    "phi-2": (_config("phi", 51200, 2560, 10240, 32, 32, 32, 2048, 1e4, partial_rotary_factor=0.4), None, None),
    "Phi-3-mini-4k": (PHI3_4K, 2047, None),
    "Phi-3.5-mini": (PHI3_128K, None, 4096),
    "Phi-4-mini": (_PHI4_MINI, None, 4096),
    "Phi-3.5-MoE": (_PHI_MOE, None, 4096),
    "Qwen2.5-7B with YaRN": (
        _config("qwen2", 152064, 3584, 18944, 28, 28, 4, 32768, 1e6, rope_scaling=_YARN, **_UNUSED_WINDOW),
        None,
        None,
    ),
    "Qwen1.5-MoE-A2.7B": (
        _config("qwen2_moe", 151936, 2048, 5632, 24, 16, 16, 8192, 1e6, **_UNUSED_WINDOW),
        None,
        None,
    ),
    "Qwen3-30B-A3B": (_QWEN3_MOE | _UNUSED_WINDOW, None, None),
    "OLMoE-1B-7B": (_config("olmoe", 50304, 2048, 1024, 16, 16, 16, 4096, 1e4, clip_qkv=None), None, None),
    "stablelm-2-1_6b": (
        _config("stablelm", 100352, 2048, 5632, 24, 32, 32, 4096, 10000, use_qkv_bias=True),
        None,
        None,
    ),
}
