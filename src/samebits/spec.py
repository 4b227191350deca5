"""What a model computes, in terms that no family or file format shows through."""

from dataclasses import dataclass
from enum import IntEnum


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    QUICK_GELU = 4
    RELU = 5
    SIGMOID = 6


class Weighting(IntEnum):
    """A chosen expert's weight is a softmax over a pool of the router's logits. This names the pool."""

    CHOSEN = 0
    ALL = 1
    NEAR = 2  # sparsemixer: the experts not yet chosen whose logits are near this one's


@dataclass(frozen=True)
class Router:
    experts: int
    top_k: int
    weighting: Weighting = Weighting.CHOSEN
    margin: float = 0.0  # for NEAR: the largest relative distance

    # These matter only to a request that samples the second expert or sets a capacity.
    thinned: bool = False  # sampling keeps the runner-up with twice its probability, and never takes another
    renormalized: bool = True  # a top-2 route whose partner is dropped takes the whole weight
    prioritized: bool = False  # a full expert keeps the tokens that are surest of their first choice, not the earliest


@dataclass(frozen=True)
class Layer:
    inner_size: int  # of the feed-forward, or of one expert
    router: Router | None = None
    shared_size: int = 0  # of an expert that every token uses, weighted by its own sigmoid gate
    window: int | None = None  # keys that a query sees, itself included


@dataclass(frozen=True)
class Waves:
    """Position p gives amplitude * cos(p * f) and amplitude * sin(p * f), for each frequency f."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0


@dataclass(frozen=True)
class Rotary:
    """Rotates channels (i, i + n) of each query and key head, for n frequencies."""

    waves: Waves
    long_waves: Waves | None = None  # used at every position once the context is longer than `switch`
    switch: int | None = None
    dynamic: bool = False  # dynamic NTK: the context ends where the waves would start to change


@dataclass(frozen=True)
class Sinusoidal:
    """Adds the sines, then the cosines, of position + offset to the embedding."""

    waves: Waves
    offset: int = 0


@dataclass(frozen=True)
class Learned:
    """Adds row position + offset of a table to the embedding."""

    rows: int
    offset: int = 0


@dataclass(frozen=True)
class HeadNorm:
    """A norm of queries and keys, before rotation."""

    whole: bool = False  # over all heads at once, not each alone
    per_head_weights: bool = False


@dataclass(frozen=True)
class Framing:
    """How a picture becomes a square: padded if there is a fill, resized, and cropped about its centre."""

    size: int
    short_side: int | None  # after resizing; None stretches the picture to the square
    resample: int  # Pillow's number for the filter
    fill: tuple[int, ...] | None


@dataclass(frozen=True)
class Vision:
    """A tower, whose blocks read a picture's patches without a mask, and a projector to the decoder's width."""

    encoder: "ModelSpec"  # its max_length is the patches and the class token
    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    patch_size: int
    class_token: bool  # with it comes a norm before the first block
    depth: int  # the blocks that run
    rows: int  # the last of the tower's, which enter the decoder
    projector_depth: int
    projector_activation: Activation
    placeholder: int  # the token id that stands for each of those rows


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    positions: Rotary | Sinusoidal | Learned
    max_length: int
    attention_scale: float
    norm_eps: float
    centered_norm: bool = False  # LayerNorm rather than RMSNorm
    head_norm: HeadNorm | None = None
    activation: Activation = Activation.SILU
    gated: bool = True  # the feed-forward is down(activation(gate) * up), not down(activation(up))
    parallel_block: bool = False  # attention and feed-forward read the same norm of the layer's input
    biases: frozenset[str] = frozenset()  # the roles, as in models/manifest.py, that have a bias
    tied_head: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    vision: Vision | None = None

    @property
    def window(self) -> int | None:
        """The most keys that any layer sees, or None if some layer sees all."""
        windows = [layer.window for layer in self.layers if layer.window]
        return max(windows) if len(windows) == len(self.layers) else None

    @property
    def switch(self) -> int | None:
        """The longest context that uses the short rotary waves, if there are long ones."""
        return self.positions.switch if isinstance(self.positions, Rotary) else None
