"""fairseq's MoE language model, from others' code: XGLM's decoder, and torchscale's copy of the gates."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import XGLMConfig, XGLMModel

PAD = 1


def tiny_options(**changes):
    """The model section of a checkpoint's cfg, and the size of the vocabulary."""
    return {
        "vocab_size": 203,
        "decoder_layers": 4,
        "decoder_embed_dim": 24,
        "decoder_ffn_embed_dim": 21,
        "decoder_attention_heads": 2,
        "activation_fn": "gelu",
        "share_decoder_input_output_embed": True,
        "max_target_positions": 2048,
        "moe_freq": 2,
        "moe_expert_count": 8,
        "moe_second_expert_policy": "all",
        "moe_eval_capacity_token_fraction": 0.25,
        **changes,
    }


def gate_table(logits, options, fraction=1.0, policy="all", pads=None):
    """[tokens, experts]: the weight of each route, and 0 where there is none."""
    routing = pytest.importorskip("torchscale.component.xmoe.routing", reason="pip install --no-deps torchscale==0.3.0")
    histc = torch.histc  # only for logging, and it takes no integers on a CPU
    shared = {"input_mask": pads, "eval_mode": True, "moe_eval_capacity_token_fraction": fraction}
    with mock.patch.object(torch, "histc", lambda values, **rest: histc(values.float(), **rest)):
        if options.get("moe_top1_expert"):
            return routing.top1gating(logits, **shared)[1].sum(-1)
        return routing.top2gating(
            logits,
            second_expert_policy=policy,
            normalize_gate_prob_before_dropping=options.get("moe_normalize_gate_prob_before_dropping", False),
            batch_prioritized_routing=options.get("moe_batch_prioritized_routing", False),
            **shared,
        )[1].sum(-1)


class Experts(nn.Module):
    def __init__(self, options, activation):
        super().__init__()
        width, inner, count = (
            options["decoder_embed_dim"],
            options["decoder_ffn_embed_dim"],
            options["moe_expert_count"],
        )
        self.gate = nn.ModuleDict({"wg": nn.Linear(width, count, bias=False)})
        self.experts = nn.ModuleList(
            nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)}) for _ in range(count)
        )
        self.options, self.activation, self.gating, self.table = options, activation, {}, None

    def forward(self, hidden):
        (x,) = hidden
        self.table, total = gate_table(self.gate.wg(x), self.options, **self.gating), torch.zeros_like(x)
        for index in self.table.any(0).nonzero()[:, 0].tolist():
            expert = self.experts[index]
            total += self.table[:, index, None] * expert.fc2(self.activation(expert.fc1(x)))
        return total[None]


class LearnedPositions(nn.Embedding):
    def forward(self, position_ids, *_):
        return super().forward(position_ids + PAD + 1)


class Oracle(nn.Module):
    def __init__(self, options, seed=0):
        super().__init__()
        self.options, width = options, options["decoder_embed_dim"]
        config = XGLMConfig(
            vocab_size=options["vocab_size"],
            max_position_embeddings=options["max_target_positions"],
            d_model=width,
            ffn_dim=options["decoder_ffn_embed_dim"],
            num_layers=options["decoder_layers"],
            attention_heads=options["decoder_attention_heads"],
            activation_function=options["activation_fn"].replace("gelu_accurate", "gelu_pytorch_tanh"),
            scale_embedding=not options.get("no_scale_embedding"),
            attn_implementation="eager",
        )
        self.decoder = XGLMModel(config)  # its modules have fairseq's names
        self.decoder.output_projection = nn.Linear(width, options["vocab_size"], bias=False)
        if options["share_decoder_input_output_embed"]:
            self.decoder.output_projection.weight = self.decoder.embed_tokens.weight
        if options.get("decoder_learned_pos"):
            self.decoder.embed_positions = LearnedPositions(options["max_target_positions"] + PAD + 1, width)
        period = options["moe_freq"]
        for layer in self.decoder.layers[period - 1 :: period] if period else ():
            layer.moe_layer = Experts(options, layer.activation_fn)
            del layer.fc1
            layer.fc1 = layer.moe_layer.forward
            layer.activation_fn = layer.fc2 = nn.Identity()
        generator = torch.Generator().manual_seed(seed)
        for key, weight in self.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim == 1:
                weight.data = 0.2 * noise + (not key.endswith("bias"))
            else:
                weight.data = noise * 1.6 / weight.shape[-1] ** 0.5
        self.eval()

    @property
    def moe_layers(self):
        return [module for module in self.modules() if isinstance(module, Experts)]

    def forward(self, ids, **inputs):
        hidden = self.decoder(ids, use_cache=False, **inputs).last_hidden_state
        return SimpleNamespace(logits=self.decoder.output_projection(hidden))

    def get_input_embeddings(self):
        return self.decoder.embed_tokens

    def get_output_embeddings(self):
        return self.decoder.output_projection

    def scores(self, ids, fraction=1.0, padded_to=0):
        """The logprob of each token after the first, as `eval_lm` finds it at batch size 1."""
        rows = len(ids) - 1
        tokens = torch.tensor([ids[:-1] + [PAD] * (padded_to - rows)])
        real = torch.arange(tokens.shape[1]) < rows
        positions = torch.where(real, torch.arange(len(real)), -1)  # a pad gets row PAD of the table
        for layer in self.moe_layers:
            layer.gating = {"fraction": fraction, "pads": ~real if self.options.get("use_moe_pad_mask") else None}
        with torch.no_grad():
            logits = self(tokens, attention_mask=real[None].long(), position_ids=positions[None]).logits[0, :rows]
        for layer in self.moe_layers:
            layer.gating = {}
        return logits.log_softmax(-1)[torch.arange(rows), torch.tensor(ids[1:])].numpy()

    def weights(self):
        """The state dict under fairseq's names, with the buffers that it has."""
        weights = {"decoder.version": torch.tensor([3.0])}
        if not self.options.get("decoder_learned_pos"):
            weights["decoder.embed_positions._float_tensor"] = torch.zeros(1)
        return weights | self.state_dict()

    def save_pretrained(self, folder):
        """As a converted folder."""
        Path(folder, "config.json").write_text(json.dumps({**self.options, "model_type": "fairseq"}))
        save_file({key: weight.clone() for key, weight in self.weights().items()}, Path(folder, "model.safetensors"))
