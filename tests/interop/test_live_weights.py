"""A patched model serves the weights and adapters that it has at each call."""

import weakref

import peft
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import samebits
from samebits import SamebitsError
from samebits.interop.torch_tensors import checksums, row_sums
from tests.interop.patched import (
    PROMPTS,
    TORCH_DEVICE,
    assert_close,
    assert_same_tensor_bits,
    batch,
    logits_of,
    new_tokens,
    one_by_one,
    patched,
    tiny,
    with_oracle,
)
from tests.support import as_prompts, greedy, load, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LONG = PROMPTS[1:2]  # more than a page, so that a stale prefix cache would show


def with_lora(model, name="default", seed=0, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False, **options},
        task_type="CAUSAL_LM",
    )
    if not isinstance(model, peft.PeftModel):
        return peft.get_peft_model(model, config, name).eval()
    model.add_adapter(name, config)
    return model.eval()


def follow(model, oracle, change):
    """Apply a change to both, and see that the patched one follows it."""
    before = logits_of(model, LONG)
    for one in (model, oracle):
        change(one)
    after = logits_of(model, LONG)
    assert_close(after, logits_of(oracle, LONG))
    return before.shape != after.shape or not torch.equal(before, after)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    ids = batch(model, LONG)["input_ids"]
    model(ids, labels=ids).loss.backward()
    optimizer.step()


def grow(model):
    model.resize_token_embeddings(210)
    for table in (model.lm_head, model.model.embed_tokens):
        table.weight.data[203:] = 1.5 * table.weight.data[100:107]


def swap_rows(model):
    weight = model.model.layers[0].self_attn.k_proj.weight.data
    weight[[0, 1]] = weight[[1, 0]]


def replace_data(model):
    weight = model.model.layers[1].mlp.down_proj.weight
    weight.data = weight.data * 2


def untie(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().flip(0))


def drop_layer(model):
    del model.model.layers[1]
    model.config.num_hidden_layers = 1


CHANGES = {
    "one value through .data": lambda model: model.model.layers[0].self_attn.v_proj.weight.data[3, 5].add_(2),
    "a norm through .data": lambda model: model.model.layers[0].input_layernorm.weight.data.mul_(1.5),
    "the embedding through .data": lambda model: model.model.embed_tokens.weight.data[:, 3].neg_(),
    **{change.__name__: change for change in (train, grow, swap_rows, replace_data, untie, drop_layer)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_never_served_stale(change):
    assert follow(*with_oracle(tiny(tie_word_embeddings=True)), CHANGES[change])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_new_type_gives_the_bits_of_the_saved_model(dtype):
    model = patched(tiny("granitemoe-plain"))
    llm = load(save(model, dtype))
    expected = llm.generate(as_prompts(*LONG), greedy(4, min_tokens=4, logprobs=-1), use_tqdm=False)[0].outputs[0]
    result = model.generate(
        **batch(model, LONG), num_beams=2, max_new_tokens=1, return_dict_in_generate=True, output_scores=True
    )
    logprobs = [expected.logprobs[0][token].logprob for token in range(203)]
    assert_same_tensor_bits(result.scores[0][0], torch.tensor(logprobs))
    assert new_tokens(model, LONG, max_new_tokens=4, min_new_tokens=4) == [expected.token_ids]


def test_the_engine_lasts_until_the_weights_change_or_the_patch_is_undone():
    model = patched(with_lora(tiny()))
    live = model.get_base_model().generate.live
    engine = weakref.ref(live.current()[0].llm.engine)
    train(model)  # only the adapter
    new_tokens(model, LONG, max_new_tokens=1)
    assert live.current()[0].llm.engine is engine()
    del live
    samebits.unpatch(model)
    assert engine() is None


@pytest.mark.skipif(TORCH_DEVICE == "cpu", reason="only a GPU shares the model's weights")
def test_a_gpu_needs_no_reload_after_a_matrix_changes_in_place():
    model, oracle = with_oracle(tiny())
    loaded = model.generate.live.current()[0]
    assert follow(model, oracle, swap_rows)
    assert model.generate.live.current()[0] is loaded


@given(
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    shape=st.sampled_from([(7,), (64,), (6, 8), (5, 3), (2, 4, 6)]),
    data=st.data(),
)
def test_both_checksums_notice_sign_flips_and_swaps(dtype, shape, data):
    tensor = torch.arange(1, 1 + torch.Size(shape).numel()).to(TORCH_DEVICE, dtype).view(shape)
    edited, places = tensor.clone(), data.draw(st.lists(st.integers(0, tensor.numel() - 1), min_size=2, unique=True))
    flat = edited.view(-1)
    flat[places] = -flat[places] if data.draw(st.booleans()) else flat[places[1:] + places[:1]]
    before, same, after = checksums([tensor, tensor.clone(), edited])
    assert before == same != after
    assert torch.equal(row_sums(tensor), row_sums(tensor.clone())) and not torch.equal(
        row_sums(tensor), row_sums(edited)
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-plain", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}}),
        ("llama-plain", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama-plain", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("llama-plain", {"target_modules": ["v_proj"], "init_lora_weights": "pissa"}),
        ("gpt2-plain", {"fan_in_fan_out": True}),
        ("granitemoe-plain", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_a_peft_model_follows_training(name, options):
    model, oracle = with_oracle(with_lora(tiny(name), **options))
    assert follow(model, oracle, train)
    with model.disable_adapter(), oracle.disable_adapter():
        assert_close(logits_of(model, LONG), logits_of(oracle, LONG))


def test_merging_switching_and_scaling_adapters_count():
    model, oracle = with_oracle(with_lora(with_lora(tiny()), "other", seed=1, r=2))
    follow(model, oracle, lambda one: one.merge_adapter())
    assert follow(model, oracle, lambda one: one.get_base_model().model.layers[0].mlp.up_proj.weight.data.mul_(2))
    follow(model, oracle, lambda one: one.unmerge_adapter())
    assert follow(model, oracle, lambda one: one.set_adapter("other"))
    assert follow(model, oracle, lambda one: one.get_base_model().model.layers[0].mlp.up_proj.scale_layer(3))
    follow(model, oracle, lambda one: one.merge_adapter())
    with model.disable_adapter(), oracle.disable_adapter():
        assert_close(logits_of(model, LONG), logits_of(oracle, LONG))
    merged, expected = model.merge_and_unload(), oracle.merge_and_unload()
    assert_close(logits_of(merged, LONG), logits_of(expected, LONG))
    assert merged.generate.live


def test_an_adapter_added_after_the_patch_counts():
    model, oracle = with_oracle(tiny())
    model, oracle = with_lora(model), with_lora(oracle)
    model.load_state_dict(oracle.state_dict())
    assert_close(logits_of(model, LONG), logits_of(oracle, LONG))
    with pytest.raises(SamebitsError, match="adapter_names needs the PEFT model itself"):
        new_tokens(model, LONG, max_new_tokens=1, adapter_names=["default"])


@pytest.mark.parametrize("beams", [1, 2])
def test_one_batch_mixes_adapters(beams):
    model, oracle = with_oracle(with_lora(with_lora(tiny()), "other", seed=1, r=2))
    names, options = ["other", "__base__", "default"], {"max_new_tokens": 6, "num_beams": beams}
    expected = [one_by_one(oracle, LONG, adapter_names=[name], **options)[0] for name in names]
    assert new_tokens(model, LONG * 3, adapter_names=names, **options) == expected
    assert len(set(map(tuple, expected))) == 3
    for bad, message in [(["missing"], "unknown adapter 'missing'"), (names, "for each of 1 prompts")]:
        with pytest.raises(SamebitsError, match=message):
            new_tokens(model, LONG, adapter_names=bad, **options)
    assert new_tokens(model, LONG, **options) == expected[2:]


def test_a_live_adapter_has_the_digest_of_the_saved_one(tmp_path):
    model = patched(with_lora(tiny().bfloat16(), use_rslora=True))
    model.save_pretrained(tmp_path)
    _, (adapter,) = model.get_base_model().generate.live.current()
    assert adapter.digest == load(save(tiny(), "bfloat16")).adapter(tmp_path).digest


def hooked(model):
    model.model.layers[1].register_forward_hook(lambda module, inputs, output: output * 2)
    return model


def with_own_forward(model):
    model.model.layers[0].mlp.forward = lambda x: x
    return model


def with_two_active(model):
    model = with_lora(with_lora(model), "other")
    model.base_model.set_adapter(["default", "other"])
    return model


def with_peft(config):
    return lambda model: peft.get_peft_model(model, config)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (hooked, "model.layers.1 has a forward hook"),
        (with_own_forward, "model.layers.0.mlp .* forward of its own"),
        (with_two_active, "several adapters are active"),
        (lambda model: with_lora(model, use_dora=True), "use_dora"),
        (lambda model: with_lora(model, lora_bias=True), "lora_bias"),
        (with_peft(peft.IA3Config(task_type="CAUSAL_LM")), "only LoRA"),
        (with_peft(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), "PREFIX_TUNING"),
        (lambda model: model.double(), "embed_tokens.weight is not one of"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(change, message, patch_first):
    model = change(patched(tiny()) if patch_first else tiny())
    with pytest.raises(SamebitsError, match=message):
        new_tokens(model, LONG, max_new_tokens=1) if patch_first else patched(model)
    assert patch_first or not any("generate" in vars(module) for module in model.modules())


def test_other_objects_devices_and_options_are_refused():
    unsupported = hf.BloomForCausalLM(hf.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=1))
    wrapped = tiny()
    wrapped.generate = lambda: None
    for model, options, message in [
        (wrapped, {}, "a generate of its own"),
        ("gpt2", {}, "not a str"),
        (tiny().model, {}, "not a LlamaModel"),
        (unsupported, {}, "'bloom', which is not supported"),
        (tiny().to("meta"), {}, "is on meta"),
        (tiny(), {"device": "cpu"}, "unknown option 'device'"),
    ]:
        with pytest.raises(SamebitsError, match=message):
            samebits.patch(model, **options)
