"""Every weight that a spec needs, by its role in the decoder."""

import math
from typing import NamedTuple

from samebits.spec import Layer, Learned, ModelSpec, Vision

TOWER = "tower_"  # leads the roles of a vision tower and its projector


class Key(NamedTuple):
    role: str
    layer: int | None = None
    expert: int | None = None
    part: str = "weight"  # or "bias"


Shapes = dict[str, tuple[int, ...]]


def manifest(spec: ModelSpec) -> dict[Key, tuple[int, ...]]:
    """Matrices are [outputs, inputs]."""
    shapes: dict[Key, tuple[int, ...]] = {}

    def add(roles: Shapes, layer: int | None = None, expert: int | None = None) -> None:
        for role, shape in roles.items():
            shapes[Key(role, layer, expert)] = shape
            if role in spec.biases:
                shapes[Key(role, layer, expert, "bias")] = shape[:1]

    add({"embedding": (spec.vocab_size, spec.hidden_size), "final_norm": (spec.hidden_size,)})
    if isinstance(spec.positions, Learned):
        add({"positions": (spec.positions.rows, spec.hidden_size)})
    add({"head": (spec.vocab_size, spec.hidden_size)})
    if spec.tied_head:
        del shapes[Key("head")]
    for index, layer in enumerate(spec.layers):
        add(_layer_shapes(spec, layer), index)
        for expert in range(layer.router.experts if layer.router else 0):
            add(_feed_forward_shapes(spec, "expert_", layer.inner_size), index, expert)
    return shapes | (_tower_manifest(spec.vision, spec.hidden_size) if spec.vision else {})


def parameter_count(spec: ModelSpec) -> int:
    return sum(map(math.prod, manifest(spec).values()))


def _tower_manifest(vision: Vision, outputs: int) -> dict[Key, tuple[int, ...]]:
    spec, width = vision.encoder, vision.encoder.hidden_size
    roles: Shapes = {"patches": (width, 3, vision.patch_size, vision.patch_size)}
    roles |= {"class": (width,), "first_norm": (width,)} if vision.class_token else {}
    roles |= {f"projector{n}": (outputs, outputs if n else width) for n in range(vision.projector_depth)}
    shapes = {key: shape for key, shape in manifest(spec).items() if key.layer is not None or key.role == "positions"}
    shapes |= {Key(role): shape for role, shape in roles.items()}
    shapes |= {Key(role, part="bias"): shape[:1] for role, shape in roles.items() if role in spec.biases}
    return {key._replace(role=TOWER + key.role): shape for key, shape in shapes.items()}


def _layer_shapes(spec: ModelSpec, layer: Layer) -> Shapes:
    hidden, queries, keys = spec.hidden_size, spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    shapes: Shapes = {"attention_norm": (hidden,), "q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    shapes["o"] = (hidden, queries)
    if spec.head_norm:
        shared = not (spec.head_norm.whole or spec.head_norm.per_head_weights)
        shapes |= {"q_norm": (spec.head_size if shared else queries,), "k_norm": (spec.head_size if shared else keys,)}
    if not spec.parallel_block:
        shapes["mlp_norm"] = (hidden,)
    if layer.shared_size:
        shapes |= {"shared_weight": (1, hidden), **_feed_forward_shapes(spec, "shared_", layer.shared_size)}
    if layer.router:
        return shapes | {"router": (layer.router.experts, hidden)}
    return shapes | _feed_forward_shapes(spec, "", layer.inner_size)


def _feed_forward_shapes(spec: ModelSpec, prefix: str, size: int) -> Shapes:
    shapes: Shapes = {f"{prefix}gate": (size, spec.hidden_size)} if spec.gated else {}
    return shapes | {f"{prefix}up": (size, spec.hidden_size), f"{prefix}down": (spec.hidden_size, size)}
