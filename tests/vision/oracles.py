"""Small LLaVA and MoE-LLaVA models, built from `transformers` parts and saved as upstream saves them."""

import atexit
import base64
import copy
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import pre_tokenizers

MOE_KINDS = ["phi", "stablelm", "qwen"]
MERGED = [b"th", b"he", b"the", b" the", b" a", b"er", b"an", b"is", b" is", b"US", b"ER", b"USER"]
TOWER = {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 5}
TEXT = {
    "vocab_size": 500,
    "hidden_size": 80,
    "intermediate_size": 60,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_SPECIALS = {"phi": 1, "stablelm": 33, "qwen": 208}  # ids after the last merge
_PARTS_TEMPLATE = (
    "{% for message in messages %}{{ message.role | upper }}: "
    "{% for part in message.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"
    "{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def picture(seed, size=(61, 44)):
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def randomised(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for key, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        scale = 1.3 / weight[0].numel() ** 0.5
        weight.data = 0.2 * noise + (not key.endswith("bias")) if weight.ndim == 1 else noise * scale
    return model.eval().requires_grad_(False)


def scratch_folder():
    folder = Path(tempfile.mkdtemp(prefix="samebits-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def tower_of(kind, **options):
    """The model and its image processor."""
    size = options["image_size"]
    if kind == "clip":
        processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": size}, crop_size=size)
        return transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**options)), processor
    processor = transformers.SiglipImageProcessorPil(size={"height": size, "width": size})
    return transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**options)), processor


class PlainMoE(torch.nn.Module):
    """DeepSpeed's layer and its parameter names, with the runner-up as the second expert and nothing dropped."""

    def __init__(self, width, expert, num_experts, k):
        super().__init__()
        self.k, self.deepspeed_moe = k, torch.nn.Module()
        self.deepspeed_moe.gate, self.deepspeed_moe.experts = torch.nn.Module(), torch.nn.Module()
        self.deepspeed_moe.gate.wg = torch.nn.Linear(width, num_experts, bias=False)
        copies = (copy.deepcopy(expert) for _ in range(num_experts))
        self.deepspeed_moe.experts.deepspeed_experts = torch.nn.ModuleList(copies)

    def forward(self, x):
        weights, ids = self.deepspeed_moe.gate.wg(x).softmax(-1).topk(self.k)
        weights = weights / weights.sum(-1, keepdim=True) if self.k > 1 else weights
        output = torch.zeros_like(x)
        for number, expert in enumerate(self.deepspeed_moe.experts.deepspeed_experts):
            chosen = (ids == number).any(-1)
            output[chosen] += weights[ids == number][:, None] * expert(x[chosen])
        return output


class MoeLlava(torch.nn.Module):
    """Upstream's forward pass, at batch size 1. `moe(width, expert, num_experts, k)` makes an MoE layer."""

    def __init__(self, kind, tower="clip", k=2, moe=PlainMoE, tower_options=None, **text_options):
        super().__init__()
        self.kind, self.k, self.text_options = kind, k, TEXT | text_options
        family, extra = {
            "phi": ("phi", {"partial_rotary_factor": 0.4}),
            "stablelm": ("stablelm", {"partial_rotary_factor": 0.5, "layer_norm_eps": 1e-2, "use_qkv_bias": True}),
            "qwen": ("qwen2", {"rope_theta": 500.0, "rms_norm_eps": 1e-2}),
        }[kind]
        config = transformers.AutoConfig.for_model(family, **self.text_options, **extra)
        self.text = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.text.lm_head.bias, width = None, config.hidden_size
        for layer in self.text.model.layers[::2]:
            layer.mlp = moe(width, layer.mlp, 4, k)
        self.tower, self.processor = tower_of(tower, **TOWER | {"image_size": 47} | (tower_options or {}))
        self.projector = torch.nn.Sequential(
            torch.nn.Linear(self.tower.config.hidden_size, width), torch.nn.GELU(), torch.nn.Linear(width, width)
        )
        self.tokens = 256 + len(MERGED) + _SPECIALS[kind]
        randomised(self)

    def inputs(self, ids, pictures):
        """Each -200 becomes a picture's rows."""
        pictures, embed = iter(pictures), self.text.get_input_embeddings()
        rows = [self.rows(next(pictures)) if token == -200 else embed(torch.tensor([token])) for token in ids]
        return torch.cat(rows)[None]

    def rows(self, image):
        side = max(image.size)
        square = Image.new("RGB", (side, side), tuple(int(255 * mean) for mean in self.processor.image_mean))
        square.paste(image.convert("RGB"), ((side - image.width) // 2, (side - image.height) // 2))
        pixels = self.processor(square, return_tensors="pt").pixel_values.to(self.tower.dtype)
        return self.projector(self.tower(pixels, output_hidden_states=True).hidden_states[-2][0, 1:])

    def logprobs(self, ids, pictures):
        return self.text(inputs_embeds=self.inputs(ids, pictures)).logits[0, :, : self.tokens].log_softmax(-1)

    def config(self):
        options = {name: value for name, value in self.text_options.items() if value is not None}
        places = list(range(0, options["num_hidden_layers"], 2))
        own = {
            "phi": {"partial_rotary_factor": 0.4, "hidden_act": "gelu_new", "rope_scaling": None},
            "stablelm": {"rope_pct": 0.5, "norm_eps": 1e-2},
            "qwen": {
                "kv_channels": 20,
                "intermediate_size": 2 * options["intermediate_size"],
                "rotary_emb_base": 500,
                "layer_norm_epsilon": 1e-2,
                "seq_length": 900,
                "use_dynamic_ntk": True,
                "use_logn_attn": True,
                "no_bias": True,
            },
        }[self.kind]
        moe = {"moe_enable": True, "moe_layers_idx": places, "num_experts": [4] * len(places), "top_k_experts": self.k}
        return {
            **options,
            **own,
            "model_type": f"moe_llava_{self.kind}",
            "auto_map": {"AutoConfig": "own_code.Config"},
            "moe": moe | {"eval_capacity_factor": 2.0, "min_capacity": 0, "use_residual": False},
            "mm_image_tower": "tower",
            "mm_video_tower": None,
            "image_projector_type": "mlp2x_gelu",
            "mm_vision_select_layer": -2,
            "mm_vision_select_feature": "patch",
            "image_aspect_ratio": "pad",
            "mm_use_im_start_end": False,
        }

    def tensors(self, with_tower=True):
        tensors = dict(self.text.state_dict())
        tensors |= {f"model.mm_projector.image_spatial_proj.{n}": t for n, t in self.projector.state_dict().items()}
        for name, tensor in self.tower.state_dict().items() if with_tower else ():
            tensors[f"model.image_tower.image_tower.vision_model.{name.removeprefix('vision_model.')}"] = tensor
        return _qwen_names(tensors) if self.kind == "qwen" else tensors

    def save(self, with_tower=True):
        folder = scratch_folder()
        (folder / "config.json").write_text(json.dumps(self.config()))
        (folder / "own_code.py").write_text("raise SystemExit('the code of a checkpoint ran')")
        save_file(self.tensors(with_tower), folder / "model.safetensors")
        self.processor.save_pretrained(folder / "tower")
        (self.tower.config if with_tower else self.tower).save_pretrained(folder / "tower")
        if self.kind == "phi":
            gpt2_tokenizer().backend_tokenizer.model.save(str(folder))
        else:
            write_tiktoken(folder / ("qwen.tiktoken" if self.kind == "qwen" else "arcade100k.tiktoken"), MERGED)
            own_class = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own_code.Own", None]}}
            (folder / "tokenizer_config.json").write_text(json.dumps(own_class))
        return folder


def _qwen_names(tensors):
    for name in [name for name in tensors if ".self_attn.q_proj." in name and "image_tower" not in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{role}_proj")) for role in "qkv"]
        tensors[name.replace("self_attn.q_proj", "attn.c_attn")] = torch.cat(parts)
    spellings = {
        "model.embed_tokens": "model.wte",
        "model.norm": "model.ln_f",
        "model.layers": "model.h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn.o_proj": "attn.c_proj",
        "gate_proj": "w2",
        "up_proj": "w1",
        "down_proj": "c_proj",
    }
    renamed = {}
    for name, tensor in tensors.items():
        for old, new in spellings.items():
            name = name.replace(old, new)
        renamed[name.replace("model.", "transformer.", 1)] = tensor
    return renamed


def write_tiktoken(path, merged):
    tokens = [*(bytes([byte]) for byte in range(256)), *merged]
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)))
    return {token: rank for rank, token in enumerate(tokens)}


def gpt2_tokenizer():
    merges = ["t h", "h e", "th e", "Ġ the", "Ġ a", "e r", "a n", "i s", "Ġ is", "U S", "E R", "US ER"]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(m.replace(" ", "") for m in merges), "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[tuple(merge.split()) for merge in merges])


def llava(tower="clip", text="llama", **options):
    """A `transformers` model and its processor."""
    tokenizer = gpt2_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    vision, image_processor = tower_of(tower, **TOWER, image_size=47)
    config = transformers.LlavaConfig(
        vision_config=vision.config,
        text_config=transformers.AutoConfig.for_model(text, **TEXT),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        **options,
    )
    processor = transformers.LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=TOWER["patch_size"],
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=int(tower == "clip"),
        chat_template=_PARTS_TEMPLATE,
    )
    return randomised(transformers.LlavaForConditionalGeneration(config)), processor


def save_llava(model, processor, **options):
    model.save_pretrained(folder := scratch_folder(), **options)
    processor.save_pretrained(folder)
    return folder


@cache
def folder(kind):
    """Of "llava" or one of MOE_KINDS. Shared between tests: copy it before changing it."""
    return save_llava(*llava()) if kind == "llava" else MoeLlava(kind).save()
