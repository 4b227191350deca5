"""The options of `samebits eval-lm` that decide its figure, under fairseq's names."""

import ast
import dataclasses
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from samebits.errors import RequestError, check_choice, check_integer, check_number
from samebits.evaluation.blocks import BREAK_MODES

_FRACTION, _POLICY = "moe_eval_capacity_token_fraction", "moe_second_expert_policy"


@dataclass(frozen=True, kw_only=True)
class EvalLmOptions:
    data: Path
    path: str
    gen_subset: str = "test"
    sample_break_mode: str = "none"
    tokens_per_sample: int = 1024
    context_window: int = 0
    add_bos_token: bool = False
    batch_size: int | None = None
    max_tokens: int = 36000
    max_valid_steps: int | None = None
    is_moe: bool = False
    model_overrides: str = "{}"
    second_expert: str | None = None
    seed: int = 1
    remove_bpe: bool = False
    output_word_probs: bool = False
    output_word_stats: bool = False
    dictionary: Path | None = None
    retokenize: bool = False

    def __post_init__(self) -> None:
        check_choice("--sample-break-mode", self.sample_break_mode, BREAK_MODES)
        check_integer("--tokens-per-sample", self.tokens_per_sample, 1, 2**24)
        check_integer("--context-window", self.context_window, 0, self.tokens_per_sample - 1)
        check_integer("--max-tokens", self.max_tokens, 1, 2**63)
        check_integer("--seed", self.seed, 0, 2**64 - 1)
        if self.batch_size is not None:
            check_integer("--batch-size", self.batch_size, 1)
        if self.max_valid_steps is not None:
            check_integer("--max-valid-steps", self.max_valid_steps, 0)
        if self.second_expert is not None:
            check_choice("--second-expert", self.second_expert, ["best", "sample"])
        if self.capacity_fraction is not None:
            check_number(_FRACTION, self.capacity_fraction, -1e6, 1e6)
        check_choice(_POLICY, self.overrides.get(_POLICY, "all"), ["all", "sampling"])

    @cached_property
    def overrides(self) -> dict[str, Any]:
        try:
            value = ast.literal_eval(self.model_overrides.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            value = None
        if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
            raise RequestError(
                "--model-overrides must be a Python dict of plain values, such as \"{'world_size': 8}\", "
                f"not {self.model_overrides!r:.100}"
            )
        # As in fairseq, options may stand under the name of their section. Only the model's have an effect.
        section = value.pop("model") if isinstance(value.get("model"), dict) else {}
        return value | {str(name): option for name, option in section.items()}

    @property
    def capacity_fraction(self) -> float | None:
        """Only the user's. The checkpoint's own is never applied."""
        return self.overrides.get(_FRACTION)

    @property
    def samples_second_expert(self) -> bool:
        return self.second_expert == "sample" if self.second_expert else self.overrides.get(_POLICY) == "sampling"

    def within(self, limit: int) -> "EvalLmOptions":
        """With blocks, context included, that a model with this many positions can read."""
        length = min(self.tokens_per_sample, max(1, limit - self.add_bos_token))
        context = self.context_window * length // self.tokens_per_sample
        return dataclasses.replace(self, tokens_per_sample=length, context_window=context)

    def command(self, **changes: Any) -> str:
        """The command line that has these options, with some changed."""
        options, words = dataclasses.replace(self, **changes), []
        for field in dataclasses.fields(self)[1:]:
            if (value := getattr(options, field.name)) != field.default:
                words.append("--dict" if field.name == "dictionary" else "--" + field.name.replace("_", "-"))
                words += [] if value is True else [repr(self.overrides) if field.name == "model_overrides" else value]
        return " ".join(_quoted(str(word)) for word in ["samebits", "eval-lm", options.data, *words])


def _quoted(word: str) -> str:
    """For a shell. Double quotes keep a dict readable, and are safe around these characters."""
    return f'"{word}"' if "'" in word and not set(word) & set('"$`\\!') else shlex.quote(word)
