"""Models to patch, and batches as `generate` takes them."""

import copy

import torch

import samebits
from tests.support import BACKEND, DEVICE, assert_same_bits, random_ids, tiny_oracle

TORCH_DEVICE = "cuda" if BACKEND in ("cuda", "portable") else "cpu"
OPTIONS = {name: value for name, value in DEVICE.items() if name != "device"}
PAD, END = 0, 1
PROMPTS = [[2 + token for token in random_ids(seed, length)] for seed, length in enumerate([5, 70, 1, 19])]
RECORDED = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def tiny(name="llama-plain", **changes):
    return tiny_oracle(name, **{"pad_token_id": PAD, "eos_token_id": END, **changes})


def patched(model, **options):
    return samebits.patch(model.to(TORCH_DEVICE), **{**OPTIONS, **options})


def with_oracle(model, **options):
    """A patched copy, and the model itself."""
    return patched(copy.deepcopy(model), **options), model


def batch(model, prompts, side="left", pad=PAD):
    def padded(row, filler):
        padding = [filler] * (max(map(len, prompts)) - len(row))
        return padding + row if side == "left" else row + padding

    return {
        "input_ids": torch.tensor([padded(row, pad) for row in prompts], device=model.device),
        "attention_mask": torch.tensor([padded([1] * len(row), 0) for row in prompts], device=model.device),
    }


def new_tokens(model, prompts, side="left", **options):
    """Each row's output, without the padding after it."""
    result = model.generate(**batch(model, prompts, side), **options)
    rows = getattr(result, "sequences", result)[:, max(map(len, prompts)) :].tolist()
    for row in rows:
        while row and row[-1] == PAD:
            row.pop()
    return rows


def one_by_one(model, prompts, **options):
    return [row for prompt in prompts for row in new_tokens(model, [prompt], **options)]


def logits_of(model, prompts, steps=4, **options):
    """[rows, steps, vocabulary]"""
    result = model.generate(**batch(model, prompts), max_new_tokens=steps, min_new_tokens=steps, **RECORDED, **options)
    return torch.stack(result.logits, 1).cpu()


def assert_close(actual, expected):
    tolerance = 3e-2 if BACKEND == "cuda" else 2e-4
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=tolerance, rtol=tolerance)


def assert_same_tensor_bits(actual, expected):
    assert_same_bits(actual.cpu().numpy(), expected.cpu().numpy())
