"""Every option of a config is implemented, refused by name, or shown to change nothing."""

import dataclasses

import numpy as np
import pytest

from samebits.checkpoints.source import Checkpoint
from samebits.errors import CheckpointError
from samebits.models.description import describe
from samebits.models.family import transformers_config
from samebits.models.manifest import parameter_count
from tests.models.oracles import FIRST_HUB_TINY, HUB_TINY, expected_scores
from tests.models.published import PUBLISHED
from tests.support import as_prompts, load, oracle_scores, random_ids, save, tiny_config, tiny_oracle

# Options for training, for other heads, or for what a call returns. Each has a value that is not its default.
INERT = {
    **dict.fromkeys(["attention_dropout", "hidden_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.5),
    **dict.fromkeys(["initializer_range", "router_aux_loss_coef", "input_jitter_noise", "summary_first_dropout"], 0.5),
    **dict.fromkeys(["use_cache", "summary_use_proj", "summary_proj_to_labels"], False),
    **dict.fromkeys(["output_hidden_states", "output_router_logits", "reorder_and_upcast_attn"], True),
    **dict.fromkeys(["bos_token_id", "pad_token_id", "pretraining_tp", "chunk_size_feed_forward"], 2),
    "summary_type": "mean",
    "summary_activation": "tanh",
    "problem_type": "regression",
}
INERT_IN = {"mixtral": {"router_jitter_noise": 0.5}}
BOOKKEEPING = {"transformers_version", "architectures", "dtype", "return_dict", "id2label", "label2id"}
OTHER_VALUES = {
    "rope_parameters": [{"rope_type": "default", "rope_theta": 77.0}],
    "layer_types": [["full_attention"] * 2],
    "mlp_only_layers": [[0]],
    **dict.fromkeys(["hidden_act", "activation_function"], ("relu",)),
}


def described(config):
    return describe(Checkpoint("model", config, dict))


def options_of(name):
    return {field.name for field in dataclasses.fields(transformers_config(tiny_config(name)))}


def inert_options(name):
    inert = INERT | INERT_IN.get(name.split("-")[0], {})
    return {option: inert[option] for option in options_of(name) & inert.keys()}


def is_heeded(config, option):
    """Whether another value gives another model, or is refused by name."""
    config = config | {"rope_scaling": None} if option == "rope_parameters" else config
    before, value = described(config), getattr(transformers_config(config), option)
    others = [not value] if isinstance(value, bool) else [2 * value, 1, 0] if isinstance(value, int) else [2.5, 3]
    for other in OTHER_VALUES.get(option, others):
        try:
            after = described(config | {option: other})
        except CheckpointError as error:
            if f"{option}={other!r} is not implemented" in str(error):
                return True
        else:
            if (after.spec, after.end_ids) != (before.spec, before.end_ids):
                return True
    return False


@pytest.mark.parametrize("name", FIRST_HUB_TINY)
def test_every_option_that_transformers_declares_is_heeded_or_inert(name):
    configs = [tiny_config(other) for other in HUB_TINY if other.split("-")[0] == name.split("-")[0]]
    options = options_of(name) - inert_options(name).keys() - BOOKKEEPING
    assert len(options) > 10
    assert [option for option in options if not any(is_heeded(config, option) for config in configs)] == []


@pytest.mark.parametrize("name", FIRST_HUB_TINY)
def test_the_inert_options_change_nothing_in_transformers_either(name):
    ids, changes = random_ids(0, 20), inert_options(name)
    np.testing.assert_allclose(
        oracle_scores(tiny_oracle(name, **changes), ids), oracle_scores(tiny_oracle(name), ids), atol=2e-5
    )
    assert described(tiny_config(name, **changes)).spec == described(tiny_config(name)).spec


def scaled(kind, **keys):
    return {"rope_scaling": {"rope_type": kind, **keys}}


ORIGINAL, LISTS = {"original_max_position_embeddings": 128}, {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
FACTORS = LISTS | ORIGINAL


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama-plain", {"quantization_config": {"quant_method": "awq"}}, "quantised.*quantization_config.*awq"),
        ("llama-plain", {"quantization": {"bits": 4}}, "quantised.*quantization="),
        ("llama-plain", {"sliding_window": 100}, "sliding_window=100 is not implemented for llama"),
        ("llama-plain", {"rope_interleaved": True}, "rope_interleaved=True"),
        ("llama-plain", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("llama-plain", {"residual_multiplier": 0.2}, "residual_multiplier=0.2"),
        ("llama-plain", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama-plain", {"hidden_act": "relu2"}, "hidden_act='relu2'"),
        ("llama-plain", {"head_dim": 3}, "must be even"),
        ("llama-plain", {"num_key_value_heads": 4}, "cannot share 4 KV heads"),
        ("llama-plain", {"num_hidden_layers": 10**12}, "num_hidden_layers must be an integer from 1 to 1,024"),
        ("llama-plain", {"hidden_size": "72"}, "not valid.*hidden_size"),
        ("llama-plain", {"rope_theta": 0}, "rope_theta"),
        ("llama-plain", scaled("proportional"), "type 'proportional' is not implemented; the choices are"),
        ("llama-plain", scaled("default", mrope_section=[2, 2, 2]), "key 'mrope_section'"),
        ("llama-plain", scaled("dynamic", factor=1.0, alpha=1000.0), "key 'alpha'"),
        ("llama-plain", scaled("yarn", factor=2.0, llama_4_scaling_beta=0.1), "key 'llama_4_scaling_beta'"),
        ("llama-plain", scaled("linear", factor=0), "factor of rope_scaling must be a number above 0"),
        ("llama-plain", scaled("linear"), "factor"),
        ("llama-plain", scaled("longrope", **FACTORS | {"long_factor": [2.0]}), "long_factor .* list of 6"),
        ("llama-plain", scaled("longrope", **FACTORS | {"short_factor": [0] * 6}), "each short_factor"),
        ("llama-plain", {"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "key 'full_attention'"),
        ("gpt2-plain", {"rope_parameters": {"rope_theta": 9.0}}, "rope_parameters=.* is not implemented for gpt2"),
        ("qwen2-yarn", {"rope_parameters": {"rope_theta": 1e6}}, "rope_scaling would override the rope_theta"),
        ("phi3-window", scaled("longrope", **FACTORS), "embeddings=128 must be both at the top level and in"),
        ("phimoe-plain", ORIGINAL | scaled("longrope", **LISTS, short_mscale=1, long_mscale=1), "=128 must be both"),
        ("llama-plain", {"rope_scaling": "yarn"}, "rope_scaling must be a JSON object, not 'yarn'"),
        ("llama-plain", {"rms_norm_eps": -1e-5}, "norm_eps must be at least 0"),
        ("granite-plain", {"position_embedding_type": "nope"}, "position_embedding_type='nope'"),
        ("mistral-window", {"interleaved_sliding_window": [None, 16]}, "interleaved_sliding_window="),
        ("mixtral-plain", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("phimoe-plain", {"router_jitter_noise": -0.1}, "jitter must be a finite number, at least 0"),
        ("mistral-window", {"sliding_window": 0}, "window must be positive"),
        ("mixtral-plain", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types="),
        ("mixtral-plain", {"num_experts_per_tok": 6}, "cannot route to 6 of 5"),
        ("mixtral-plain", {"num_hidden_layers": 1000, "num_local_experts": 60000}, "experts in all, and the limit"),
        ("qwen2-window", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention' is not implemented"),
        ("qwen2-yarn", {"layer_types": ["sliding_attention"] * 2}, "sliding_window is unset or switched off"),
        ("qwen2-yarn", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config="),
        ("olmoe-plain", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ("phimoe-plain", {"num_experts_per_tok": 3}, "num_experts_per_tok=3"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, message):
    with pytest.raises(CheckpointError, match=f"^model: .*{message}") as caught:
        described(tiny_config(name, **changes))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": 1024},
        {"sliding_window": 16, "use_sliding_window": False},
        {"layer_types": ["full_attention"] * 2, "quantization_config": None, "is_llama_config": True},
        {"rope_scaling": None, "partial_rotary_factor": 1.0, "logit_scale": 1.0, "norm_topk_prob": False},
    ],
)
def test_options_that_change_nothing_are_accepted(changes):
    assert described(tiny_config("llama-plain", **changes)).spec == described(tiny_config("llama-plain")).spec


YARN = {"factor": 8.0, **ORIGINAL}


@pytest.mark.parametrize(
    "changes",
    [
        scaled("yarn", **YARN, beta_fast=8, beta_slow=2, truncate=False),
        scaled("yarn", **YARN, mscale=1.0, mscale_all_dim=0.6),
        scaled("yarn", **YARN, attention_factor=0.9),
        scaled("yarn", **YARN | {"factor": None}),
        scaled("longrope", **FACTORS, factor=3.0),
        scaled("longrope", **FACTORS, attention_factor=1.4),
        ORIGINAL | scaled("longrope", **LISTS),  # as in Phi-3.5 converted to Llama's layout
        ORIGINAL | scaled("yarn", factor=4.0, original_max_position_embeddings=256),
    ],
)
def test_rotary_options_agree_with_transformers(changes):
    ids, llm = random_ids(0, 200), load(save(tiny_oracle("llama-plain", **changes)))
    np.testing.assert_allclose(llm.score(as_prompts(ids))[0], expected_scores("llama-plain", ids, **changes), atol=3e-4)


@pytest.mark.parametrize("spelling", ["su", "yarn"])
def test_older_names_of_longrope_in_phi3(spelling):
    config = tiny_config("phi3-longrope")
    older = config | {"rope_scaling": config["rope_scaling"] | {"type": spelling}}
    assert described(older).spec == described(config).spec


@pytest.mark.parametrize(("kind", "length"), [("yarn", 4096), ("linear", 4096), ("dynamic", 1024)])
def test_scaling_added_to_a_config_lengthens_its_context_unless_it_is_dynamic(kind, length):
    assert described(tiny_config("qwen3-plain", **scaled(kind, factor=4.0))).spec.max_length == length


def test_mistral_with_layer_types_is_ministral():
    config = tiny_config("ministral-mixed")
    assert described(config | {"model_type": "mistral"}).spec == described(config).spec


@pytest.mark.parametrize("model", PUBLISHED)
def test_configs_at_published_sizes_match_the_models_that_transformers_builds(model):
    import torch
    from transformers import AutoModelForCausalLM

    config, window, switch = PUBLISHED[model]
    spec = described(config | {"num_hidden_layers": 2}).spec
    with torch.device("meta"):
        oracle = AutoModelForCausalLM.from_config(transformers_config(config | {"num_hidden_layers": 2}))
    assert (parameter_count(spec), spec.window, spec.switch) == (oracle.num_parameters(), window, switch)

    rotary = type(oracle.model.rotary_emb)(oracle.config)
    np.testing.assert_allclose(spec.positions.waves.frequencies, rotary.inv_freq, rtol=2e-6)
    cosines, _ = rotary(torch.zeros(1), torch.zeros(1, 1, dtype=torch.long))
    assert spec.positions.waves.amplitude == pytest.approx(cosines[0, 0, 0].item())
