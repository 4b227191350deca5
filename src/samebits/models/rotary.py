"""From a config's rope_parameters to frequencies, without libm."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from samebits import numerics
from samebits.errors import CheckpointError, check_integer, check_number
from samebits.models.family import Config
from samebits.spec import Rotary, Waves

_ORIGINAL = "original_max_position_embeddings"
_SHARED_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL)
_FROM_ORIGINAL = ("llama3", "yarn", "longrope")  # the types whose waves depend on the context before scaling
_MAX_WIDTH = 4096


class _Options:
    """rope_parameters, each checked as it is read."""

    def __init__(self, config: Config) -> None:
        self.values: Mapping[str, Any] = {k: value for k, value in config.rope_parameters.items() if value is not None}
        self.kind, self.length = self.values.get("rope_type", "default"), config.max_position_embeddings
        if self.kind not in _SCHEMES:
            raise CheckpointError(
                f"the rope_scaling type {self.kind!r:.80} is not implemented; the choices are {', '.join(_SCHEMES)}"
            )
        self.truncates = config.rope_parameters.get("truncate", True)  # null is false here, as in transformers
        self._outer_original = getattr(config, _ORIGINAL, None) if self.kind in _FROM_ORIGINAL else None
        if unknown := self.values.keys() - {*_SHARED_KEYS, *_SCHEMES[self.kind].keys.split()}:
            raise CheckpointError(f"the rope_scaling key {min(unknown)!r:.80} is not implemented for {self.kind}")

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        check_number(f"{key} of rope_scaling", value, 0, 1e30, above_low=True)
        return value

    @property
    def original(self) -> int:
        """The context before scaling. As in `transformers`, a top-level key wins, in every family."""
        value = self.values.get(_ORIGINAL, self.length) if self._outer_original is None else self._outer_original
        check_integer(_ORIGINAL, value, 2)
        return value

    @property
    def factor(self) -> float:
        return self.number("factor", self.length / self.original if self.kind in ("yarn", "longrope") else None)


def rotary_from_config(config: Config, head_size: int, partial: bool = False) -> Rotary:
    """`partial` says whether the family can leave some of a head's channels unrotated."""
    options = _Options(config)
    share = options.number("partial_rotary_factor", 1)
    if share > 1 or (share < 1 and not partial):
        raise CheckpointError(f"partial_rotary_factor={share} is not implemented for {config.model_type}")
    width, theta = int(head_size * share), options.number("rope_theta")
    if width % 2 or not 0 < width <= _MAX_WIDTH:
        raise CheckpointError(f"the rotated part of a head must be even, from 2 to {_MAX_WIDTH} channels, not {width}")
    return _SCHEMES[options.kind].scale([numerics.power(theta, -i / width) for i in range(0, width, 2)], options)


def context_length(config: Config) -> int:
    """Configs often gain linear or YaRN scaling while max_position_embeddings stays at the length before it."""
    options = _Options(config)
    stretched = options.original * options.factor if options.kind in ("linear", "yarn") else 0
    return max(options.length, int(stretched))


def check_nothing_dropped(raw: Mapping[str, Any], config: Config) -> None:
    """Refuses a config of which `transformers` would silently replace a rotary option by a default."""
    older, newer = raw.get("rope_scaling") or {}, raw.get("rope_parameters") or {}
    for key, value in newer.items() if older else ():  # scaling added to a newly saved config would lose its theta
        if value not in ("default", config.rope_parameters.get(key)):
            raise CheckpointError(f"rope_scaling would override the {key} of rope_parameters; merge it into that")
    stated = [part[_ORIGINAL] for part in (raw, older, newer) if part.get(_ORIGINAL) is not None]
    if (older or newer) and stated:  # phi3 reads it only at the top level, and phimoe only inside
        options = _Options(config)
        if options.kind in _FROM_ORIGINAL and options.original not in stated:
            raise CheckpointError(f"{_ORIGINAL}={stated[0]!r:.80} must be both at the top level and in rope_scaling")


def scaling_in_words(config: Config) -> str:
    options = _Options(config)
    if options.kind == "default":
        return "none"
    if options.kind == "dynamic":
        return f"dynamic NTK, served up to {options.length:,} tokens, past which it would change old keys"
    if options.kind == "longrope":
        return f"longrope, with the long factors past {options.original:,} tokens"
    return f"{options.kind}, {options.factor:g} times {options.original:,} tokens"


def _unscaled(frequencies: Sequence[float], _: _Options) -> Rotary:
    return Rotary(Waves(tuple(frequencies)))


def _dynamic(frequencies: Sequence[float], _: _Options) -> Rotary:
    return Rotary(Waves(tuple(frequencies)), dynamic=True)


def _linear(frequencies: Sequence[float], options: _Options) -> Rotary:
    return Rotary(Waves(tuple(frequency / options.factor for frequency in frequencies)))


def _llama3(frequencies: Sequence[float], options: _Options) -> Rotary:
    low, high = options.number("low_freq_factor"), options.number("high_freq_factor")
    if high <= low:
        raise CheckpointError(f"high_freq_factor must be above low_freq_factor, but they are {high} and {low}")
    turns = (options.original * frequency / math.tau for frequency in frequencies)  # over the original context
    return Rotary(Waves(_slowed(frequencies, [(high - count) / (high - low) for count in turns], options.factor)))


def _yarn(frequencies: Sequence[float], options: _Options) -> Rotary:
    def index_with(turns: float) -> float:
        """Where, among the frequencies, a wave turns this often over the original context."""
        wavelength = options.original / turns
        return len(frequencies) * numerics.ln(wavelength / math.tau) / numerics.ln(options.number("rope_theta"))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * numerics.ln(max(1, options.factor))

    first, last = index_with(options.number("beta_fast", 32)), index_with(options.number("beta_slow", 1))
    if options.truncates:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    shares = [(index - first) / (last - first or 0.001) for index in range(len(frequencies))]
    weighted = options.values.get("mscale") and options.values.get("mscale_all_dim")
    amplitude = gain(options.number("mscale")) / gain(options.number("mscale_all_dim")) if weighted else gain(1)
    return Rotary(Waves(_slowed(frequencies, shares, options.factor), options.number("attention_factor", amplitude)))


def _longrope(frequencies: Sequence[float], options: _Options) -> Rotary:
    implied = math.sqrt(1 + numerics.ln(max(1, options.factor)) / numerics.ln(options.original))

    def waves(regime: str) -> Waves:
        factors = options.values.get(key := f"{regime}_factor")
        if not isinstance(factors, list | tuple) or len(factors) != len(frequencies):
            raise CheckpointError(f"{key} of rope_scaling must be a list of {len(frequencies)} numbers")
        for factor in factors:
            check_number(f"each {key} of rope_scaling", factor, 0, 1e30, above_low=True)
        amplitude = options.number(f"{regime}_mscale", options.number("attention_factor", implied))
        return Waves(tuple(f / factor for f, factor in zip(frequencies, factors, strict=True)), amplitude)

    short, long = waves("short"), waves("long")
    switches = long != short and options.original < options.length
    return Rotary(short, long, options.original) if switches else Rotary(short)


def _slowed(frequencies: Sequence[float], shares: Sequence[float], factor: float) -> tuple[float, ...]:
    """Each frequency as it is at a share of 0 or less, divided by the factor at 1 or more, and a blend between."""
    clamped = (min(1, max(0, share)) for share in shares)
    return tuple(f * (1 - share) + f / factor * share for f, share in zip(frequencies, clamped, strict=True))


class _Scheme(NamedTuple):
    scale: Callable[[Sequence[float], _Options], Rotary]
    keys: str  # that it may have, besides the shared ones


_SCHEMES = {
    "default": _Scheme(_unscaled, ""),
    "linear": _Scheme(_linear, "factor"),
    "dynamic": _Scheme(_dynamic, "factor"),  # it scales nothing up to max_position_embeddings, where the context ends
    "llama3": _Scheme(_llama3, "factor low_freq_factor high_freq_factor"),
    # "finetuned" matters only to a dynamic form of YaRN, which is another type.
    "yarn": _Scheme(_yarn, "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate finetuned"),
    "longrope": _Scheme(_longrope, "factor attention_factor short_factor long_factor short_mscale long_mscale"),
}
