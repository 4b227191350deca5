"""The arguments of one call of `generate`: resolved as `transformers` does, with the padding taken out."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import EosTokenCriteria, GenerationConfig, GenerationMixin, MaxLengthCriteria

from samebits.errors import RequestError, check_integer, check_names, first_line

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_OURS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer")
_REFUSED_OPTIONS = (  # of a GenerationConfig. Each is off when it is false
    *("output_attentions", "output_hidden_states", "token_healing", "penalty_alpha", "dola_layers", "low_memory"),
    *("constraints", "force_words_ids", "diversity_penalty"),
    *("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"),
)


@dataclass(frozen=True)
class Call:
    """A row is a prompt of the caller's, repeated for each of its samples. With beams, it is one search."""

    config: Any  # a GenerationConfig with every default filled in
    input_ids: torch.Tensor  # [rows, width], padded as the caller did
    aligned_ids: torch.Tensor  # the same on the CPU, with all padding moved to the left
    prompts: list[list[int]]
    most_tokens: list[int]  # new ones, for each row
    fewest_tokens: list[int]
    end_ids: list[int]
    logits_processor: Sequence[Any]
    stopping_criteria: Sequence[Any]
    prefix_allowed_tokens_fn: Any
    streamer: Any
    tokenizer: Any

    @property
    def copies(self) -> int:
        """Rows for each of the caller's prompts."""
        return _copies(self.config)

    @property
    def pad_id(self) -> int | None:
        return None if self.config._pad_token_tensor is None else int(self.config._pad_token_tensor)

    @property
    def has_own_end_ids(self) -> bool:
        """Whether a criterion changed the end ids. A least length still holds back only those of the config."""
        configured = self.config._eos_token_tensor
        return self.end_ids != ([] if configured is None else configured.flatten().tolist())

    def wants(self, output: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{output}"))

    def padding(self, row: int) -> torch.Tensor:
        return self.aligned_ids[row, : self.aligned_ids.shape[1] - len(self.prompts[row])]


def by_name(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `generate`, with the positional ones under their names."""
    given = _SIGNATURE.bind(None, *args, **kwargs).arguments
    del given["self"]
    return {**given.pop("kwargs", {}), **given}


def parse_call(model: Any, arguments: Mapping[str, Any]) -> Call:
    given = dict(arguments)
    ours = {name: given.pop(name, None) for name in _OURS}
    inputs, input_ids, mask = (given.pop(name, None) for name in ("inputs", "input_ids", "attention_mask"))
    passed_config = given.pop("generation_config", None)
    if not isinstance(passed_config, GenerationConfig | None):
        raise RequestError(f"generation_config must be a GenerationConfig, not {type(passed_config).__name__}")
    for name in ("logits_processor", "stopping_criteria"):
        if not isinstance(ours[name], list | tuple | None) or not all(map(callable, ours[name] or ())):
            raise RequestError(f"{name} must be a list of callables")
    configs = [config for config in (passed_config, model.generation_config) if config is not None]
    has_max_length = given.get("max_length") is not None or any(config.max_length is not None for config in configs)
    try:
        config, others = model._prepare_generation_config(passed_config, **given)
    except (ValueError, TypeError) as error:
        raise RequestError(first_line(error)) from None
    _refuse_what_is_not_served(model, config, others, ours["streamer"])

    if inputs is not None and input_ids is not None:
        raise RequestError("pass inputs or input_ids, not both")
    input_ids = _checked_ids(inputs if input_ids is None else input_ids, config.bos_token_id, model.device)
    try:
        model._prepare_special_tokens(config, mask is not None or len(input_ids) == 1, device="cpu")
    except (ValueError, TypeError, RuntimeError) as error:
        raise RequestError(f"bos_token_id, eos_token_id and pad_token_id must be ids: {first_line(error)}") from None
    if mask is None:
        mask = model._prepare_attention_mask_for_generation(input_ids.cpu(), config, {})
    elif not isinstance(mask, torch.Tensor) or mask.shape != input_ids.shape:
        raise RequestError(f"attention_mask must be a tensor with the shape of input_ids, {list(input_ids.shape)}")
    if not (filled := (mask != 0).any(1)).all():
        raise RequestError(f"prompt {int(filled.int().argmin())} is empty: it has only padding")
    input_ids, mask = (value.repeat_interleave(_copies(config), 0) for value in (input_ids.long(), mask.cpu() != 0))
    aligned_ids = input_ids.cpu().gather(1, mask.int().argsort(dim=1, stable=True))
    prompts = [row[-length:] for row, length in zip(aligned_ids.tolist(), mask.sum(1).tolist(), strict=True)]

    # As in transformers, these two take the place of the config's own.
    end_ids, criteria = config._eos_token_tensor, []
    for criterion in ours["stopping_criteria"] or ():
        if type(criterion) is MaxLengthCriteria:
            config.max_length, config.max_new_tokens, has_max_length = criterion.max_length, None, True
        elif type(criterion) is EosTokenCriteria:
            end_ids = criterion.eos_token_id
        else:
            criteria.append(criterion)
    end_ids = [] if end_ids is None else end_ids.flatten().tolist()
    context = getattr(model.config, "max_position_embeddings", 2**31 - 1)
    most = [_most_tokens(config, len(prompt), has_max_length, context) for prompt in prompts]
    fewest = [min(_fewest_tokens(config, len(prompt)), limit) for prompt, limit in zip(prompts, most, strict=True)]
    ours |= {"stopping_criteria": criteria, "logits_processor": list(ours["logits_processor"] or ())}
    end_ids = [token for token in end_ids if 0 <= token < model.config.vocab_size]
    return Call(config, input_ids, aligned_ids, prompts, most, fewest, end_ids, **ours)


def _refuse_what_is_not_served(model: Any, config: Any, others: Mapping[str, Any], streamer: Any) -> None:
    others = {name: value for name, value in others.items() if value is not None and value is not False}
    known = [*_SIGNATURE.parameters, *inspect.signature(model.forward).parameters, *vars(config), "past_key_values"]
    check_names("argument", others, known)
    refused = [*others, *(name for name in _REFUSED_OPTIONS if getattr(config, name, None))]
    refused += [name for name in ("guidance_scale", "num_beam_groups") if getattr(config, name) not in (None, 1)]
    if config.cache_implementation in ("quantized", "paged"):
        refused.append(f"cache_implementation={config.cache_implementation!r}")
    if refused:
        raise RequestError(f"a patched model cannot honour {refused[0]}; samebits.unpatch(model) undoes the patch")
    check_integer("num_beams", config.num_beams, 1, 1024)
    check_integer("num_return_sequences", config.num_return_sequences, 1, 16384)
    if config.num_beams > 1 and config.do_sample:
        raise RequestError("a patched model cannot honour num_beams with do_sample=True; pass do_sample=False")
    if config.num_beams > 1 and streamer is not None:
        raise RequestError("streamer cannot be used with num_beams above 1")


def _copies(config: Any) -> int:
    return 1 if config.num_beams > 1 else config.num_return_sequences


def _checked_ids(ids: Any, start_id: int | None, device: torch.device) -> torch.Tensor:
    if ids is None and start_id is not None:
        return torch.tensor([[start_id]], device=device)
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        found = f"{ids.dtype} {list(ids.shape)}" if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise RequestError(f"input_ids must be an integer tensor of [prompts, tokens], not {found}")
    if not ids.numel():
        raise RequestError("input_ids is empty")
    return ids


def _most_tokens(config: Any, length: int, has_max_length: bool, context: int) -> int:
    if config.max_new_tokens is not None:
        check_integer("max_new_tokens", config.max_new_tokens, 1)
        return config.max_new_tokens
    if not has_max_length:  # the default counts new tokens
        return max(1, min(config.max_length, context - length))
    check_integer("max_length", config.max_length, 1)
    if length >= config.max_length:
        raise RequestError(f"max_length is {config.max_length:,}, and a prompt alone has {length:,} tokens")
    return config.max_length - length


def _fewest_tokens(config: Any, length: int) -> int:
    if config.min_new_tokens is not None:
        check_integer("min_new_tokens", config.min_new_tokens, 0)
        return config.min_new_tokens
    check_integer("min_length", config.min_length or 0, 0)
    return max(0, (config.min_length or 0) - length)
