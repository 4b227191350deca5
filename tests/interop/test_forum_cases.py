"""Three reports of other text at batch size 3 than at 1, on the real dense model."""

import peft
import pytest
import torch
import transformers as hf

from tests.interop.patched import RECORDED, assert_same_tensor_bits, patched
from tests.support import DENSE

pytestmark = pytest.mark.slow

QUESTION = "Why is the sky blue?"
LONGER = [
    "Write a few lines about a lighthouse keeper who has never once seen the sea, and say how that came about.",
    "List three uses of copper wire in an old house.",
]


@pytest.fixture(scope="module")
def tokenizer():
    return hf.AutoTokenizer.from_pretrained(DENSE)


def real_model():
    return hf.AutoModelForCausalLM.from_pretrained(DENSE, dtype=torch.bfloat16)


def chat(tokenizer, question):
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], tokenize=False, add_generation_prompt=True
    )


def answer_in_any_company(model, tokenizer, text, **options):
    """Alone, as copies, and padded on either side among longer rows, the text must give the same bits."""
    beams, longer = options.get("num_beams", 1), [chat(tokenizer, other * 2) for other in LONGER]

    def run(texts, row, side):
        inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side=side).to(model.device)
        result = model.generate(**inputs, **options, **RECORDED)
        assert torch.equal(model.generate(**inputs, **options), result.sequences)
        lines = slice(row * beams, (row + 1) * beams)
        steps = [
            torch.cat([logits[lines], scores[lines]])
            for logits, scores in zip(result.logits, result.scores, strict=True)
        ]
        score = result.sequences_scores[row : row + 1] if beams > 1 else torch.zeros(1)
        return result.sequences[row, inputs["input_ids"].shape[1] :].tolist(), torch.stack(steps), score

    tokens, steps, score = run([text], 0, "left")
    for company in [([text] * 3, 2, "left"), ([longer[0], text, longer[1]], 1, "left"), ([*longer, text], 2, "right")]:
        other_tokens, other_steps, other_score = run(*company)
        assert other_tokens == tokens + [tokenizer.pad_token_id] * (len(other_tokens) - len(tokens))
        assert_same_tensor_bits(other_steps[: len(steps)], steps)
        assert_same_tensor_bits(other_score, score)
    return tokens


def test_llama_greedy(tokenizer):
    model = patched(real_model(), enable_prefix_caching=False)
    tokens = answer_in_any_company(model, tokenizer, chat(tokenizer, QUESTION), max_new_tokens=16)
    assert "sky" in tokenizer.decode(tokens)


def test_lora_with_left_padding_and_a_least_length(tokenizer):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        real_model(), peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    )
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.01)
    model = patched(model.eval(), enable_prefix_caching=False)

    done = chat(tokenizer, "What is 2 + 2?") + "2 + 2 = 4."  # so the model wants to end at once
    inputs = tokenizer([done], return_tensors="pt").to(model.device)
    length = inputs["input_ids"].shape[1]
    # min_length counts the prompt, as it does unpatched: that is why 2 allowed an empty answer.
    assert model.generate(**inputs, max_new_tokens=8, min_length=2)[0, length:].tolist() == [tokenizer.eos_token_id]
    tokens = answer_in_any_company(model, tokenizer, done, max_new_tokens=8, min_length=length + 2)
    assert tokenizer.eos_token_id not in tokens[:2]
    assert model.generate(**inputs, max_new_tokens=8, min_new_tokens=2)[0, length:].tolist() == tokens


def test_mistral_under_beam_search(tokenizer):
    """The dense model's weights in Mistral's class, with a window that the prompts pass."""

    sizes = {
        name: value
        for name, value in hf.AutoConfig.from_pretrained(DENSE).to_dict().items()
        if name not in ("model_type", "architectures")
    }
    config = hf.MistralConfig(**sizes, sliding_window=48)
    model = hf.MistralForCausalLM.from_pretrained(DENSE, config=config, dtype=torch.bfloat16)
    model = patched(model, enable_prefix_caching=False)
    tokens = answer_in_any_company(model, tokenizer, chat(tokenizer, QUESTION), max_new_tokens=14, num_beams=4)
    assert "sky" in tokenizer.decode(tokens)


def test_streamed_text_and_stop_strings(tokenizer):
    model, streamer = patched(real_model()), hf.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=1)
    inputs = tokenizer(["One, two, three, four,"], return_tensors="pt").to(model.device)
    result = model.generate(**inputs, max_new_tokens=20, streamer=streamer, stop_strings=["ven"], tokenizer=tokenizer)
    assert "".join(streamer) == tokenizer.decode(result[0, inputs["input_ids"].shape[1] :]) == " five, six, seven"
    generate = hf.pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
    [reply] = generate("One, two, three, four,", max_new_tokens=5, do_sample=False)
    assert reply["generated_text"] == "One, two, three, four, five, six, seven"
