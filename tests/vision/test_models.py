"""LLaVA and MoE-LLaVA against oracles, and what is refused when they load."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from samebits import SamebitsError
from samebits.checkpoints import open_checkpoint
from samebits.models.conversion import convert
from samebits.models.summary import summarise
from tests.support import GPT2, greedy, load
from tests.vision.oracles import MOE_KINDS, MoeLlava, folder, llava, picture, save_llava

QUESTION = "What color is the dirt?\nAnswer the question using a single word or phrase."
PICTURES = [picture(0), picture(1, (30, 77))]


def prompt(text, *pictures):
    return {"prompt": text, "multi_modal_data": {"image": list(pictures)}}


def assert_agrees(oracle, llm, tolerance=3e-4):
    text = "Is <image> the same as<image>\nor is it not?"
    output = llm.generate(prompt(text, *PICTURES), greedy(8, ignore_eos=True), use_tqdm=False)[0].outputs[0]
    expected = oracle.logprobs(llm.tokenizer.encode(text) + output.token_ids[:-1], PICTURES)[-8:]
    assert expected.argmax(-1).tolist() == output.token_ids
    np.testing.assert_allclose(output.token_logprobs, expected.max(-1).values, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "tower", "k"), [("phi", "clip", 2), ("phi", "siglip", 1), ("stablelm", "siglip", 2), ("qwen", "clip", 3)]
)
def test_moe_llava_agrees_with_its_oracle(kind, tower, k):
    oracle = MoeLlava(kind, tower, k)
    assert_agrees(oracle, load(oracle.save()))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("float16", 0.004)])
def test_a_half_precision_tower_stays_near_float32(dtype, tolerance):
    llm, expected = load(folder("phi"), dtype=dtype), MoeLlava("phi").rows(PICTURES[0]).numpy()
    error = llm.model.tower.rows(llm.image(PICTURES[0])) - expected
    assert 0 < np.abs(error).mean() < tolerance * np.abs(expected).mean()


@pytest.mark.parametrize(
    ("tower", "text", "options", "saving"),
    [
        ("clip", "llama", {}, {}),
        ("clip", "mistral", {"vision_feature_layer": 1, "multimodal_projector_bias": False}, {}),
        ("clip", "granite", {"projector_hidden_act": "relu"}, {"save_original_format": False}),
        ("siglip", "qwen2", {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}, {}),
    ],
)
def test_llava_agrees_with_transformers(tower, text, options, saving):
    model, processor = llava(tower, text, **options)
    llm = load(save_llava(model, processor, **saving))
    parts = [*({"type": "image", "image": one} for one in PICTURES), {"type": "text", "text": "Are these the same?"}]
    messages = [{"role": "user", "content": parts}]
    result = llm.chat(messages, greedy(6, ignore_eos=True), use_tqdm=False)[0]

    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(images=PICTURES, text=text, return_tensors="pt")
    assert result.prompt_token_ids == inputs.input_ids[0].tolist()
    expected = model.generate(**inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    assert result.outputs[0].token_ids == expected.sequences[0, -6:].tolist()
    logprobs = torch.cat(expected.logits).log_softmax(-1).max(-1).values
    np.testing.assert_allclose(result.outputs[0].token_logprobs, logprobs, atol=3e-4)


@pytest.mark.parametrize("kind", MOE_KINDS)
def test_ids_past_the_tokenizer_are_never_emitted(kind):
    llm, first_padding = load(folder(kind)), MoeLlava(kind).tokens
    for token, emitted in ((first_padding - 1, True), (first_padding, False)):
        output = llm.generate("the", greedy(1, logit_bias={token: 100}), use_tqdm=False)[0].outputs[0]
        assert (output.token_ids == [token]) == emitted
    assert llm.model.end_ids == set(llm.tokenizer.encode("<|endoftext|>"))


def test_a_tower_from_its_own_folder_and_a_converted_copy_are_the_same_model(tmp_path):
    apart = MoeLlava("phi").save(with_tower=False)
    convert(open_checkpoint(apart), tmp_path / "whole")
    assert load(apart).fingerprint == load(tmp_path / "whole").fingerprint == load(folder("phi")).fingerprint


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_named_tower_may_have_a_text_half_and_more_layers_than_the_decoder(kind):
    oracle = MoeLlava("stablelm", kind, tower_options={"num_hidden_layers": 5})
    text = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=oracle.tower.config.to_dict())
    whole, saved = transformers.AutoModel.from_config(config), oracle.save(with_tower=False)
    whole.vision_model = getattr(oracle.tower, "vision_model", oracle.tower)
    whole.save_pretrained(saved / "tower")
    assert_agrees(oracle, load(saved))


@pytest.mark.parametrize("kind", [*MOE_KINDS, "llava"])
def test_inspect_describes_it(kind):
    facts = dict(summarise(open_checkpoint(folder(kind)), check_files=True))
    assert facts["pictures"] == "81 tokens each, from 47 x 47 pixels and 2 layers of a CLIP tower"


@pytest.mark.slow
def test_the_630_token_prompt():
    tower = {"image_size": 336, "patch_size": 14}
    llm = load(MoeLlava("phi", tower_options=tower, vocab_size=51200).save(), tokenizer=GPT2)
    parts = [{"type": "image", "image": PICTURES[0]}, {"type": "text", "text": QUESTION}]
    result = llm.chat([{"role": "user", "content": parts}], greedy(1, return_routed_experts=True), use_tqdm=False)[0]
    ids = result.prompt_token_ids
    assert len(ids) == 630 and result.outputs[0].routed_experts.shape == (630, 2, 2)
    assert ids[:3] == [32, 8537, 1022] and ids[28:32] == [1294, 1137, 25, 220] and ids[32:608] == [51199] * 576
    assert ids[608:617] == [198, 2061, 3124, 318, 262, 13647, 30, 198, 33706] and ids[-4:] == [24994, 8808, 8643, 25]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("phi", {"moe": {"use_residual": True}}, "Residual MoE"),
        ("phi", {"moe": {"moe_layers_idx": [7], "num_experts": [4]}}, "moe_layers_idx"),
        ("phi", {"moe": {"moe_layers_idx": [0, 2], "num_experts": [8, 4]}}, "gate.wg.weight has the shape"),
        ("phi", {"image_projector_type": "qformer2_64"}, "qformer2_64"),
        ("phi", {"image_aspect_ratio": "anyres"}, "anyres"),
        ("phi", {"mm_use_im_start_end": True}, "mm_use_im_start_end"),
        ("phi", {"mm_image_tower": "./no/such/tower"}, "needs its image tower"),
        ("phi", {"mm_vision_select_layer": -9}, "feature layer"),
        ("qwen", {"no_bias": False}, "no_bias"),
        ("llava", {"vision_feature_layer": [-2, -1]}, "feature layer"),
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "pixtral"),
        ("llava", {"text_config": {"model_type": "gemma"}}, "gemma"),
        ("llava", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("llava", {"image_processor": {"resample": 1}}, "resample"),
        ("llava", {"image_processor": {"crop_size": 40}}, "crop_size"),
    ],
)
def test_what_is_not_implemented_is_named(tmp_path, kind, changes, message):
    copy = shutil.copytree(folder(kind), tmp_path / "model")
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
    with pytest.raises(SamebitsError, match=message):
        load(copy)


def test_deepspeed_folders_are_refused_unless_they_have_whole_weights(tmp_path):
    copy = shutil.copytree(folder("phi"), tmp_path / "model")
    (copy / "global_step10").mkdir()
    (states := copy / "global_step10" / "mp_rank_00_model_states.pt").touch()
    load(copy)
    (copy / "model.safetensors").unlink()
    for path in (copy, states.parent, states):
        with pytest.raises(SamebitsError, match="save_checkpoint"):
            load(path)
