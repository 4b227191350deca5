"""The vision tower and the projector: from a picture to rows of the decoder's input."""

from collections import OrderedDict
from functools import cached_property

import numpy as np

from samebits.models.batch import Batch
from samebits.models.decoder import Block
from samebits.models.linear import Linear, Scope
from samebits.models.manifest import TOWER, Key
from samebits.models.weights import Weights
from samebits.numerics import BLOCK
from samebits.ops.interface import Buffer, Chunk, Kind, Ops, Program
from samebits.request import Image
from samebits.tensors import FLOAT32

_REMEMBERED_BYTES = 128 << 20


class Tower:
    """It reads one picture at a time, so a picture's rows depend on nothing else."""

    def __init__(self, ops: Ops, weights: Weights) -> None:
        assert weights.spec.vision
        self._ops, self._vision, self._scale = ops, weights.spec.vision, weights.spec.embedding_scale
        spec = self._vision.encoder
        tensors = {
            key._replace(role=key.role.removeprefix(TOWER)): tensor
            for key, tensor in weights.tensors.items()
            if key.role.startswith(TOWER)
        }
        tensors[Key("patches")] = tensors[Key("patches")].view(lambda array: array.reshape(spec.hidden_size, -1))
        own = Weights(spec, tensors)
        scope = Scope(ops, own)
        self._patches = Linear(scope, ["patches"])
        self._positions = scope.weight("positions").astype(FLOAT32).read().copy()
        if class_row := scope.tensor("class"):  # its row of pixels is zero, and a tower with it has no patch bias
            self._positions[0] += class_row.astype(FLOAT32).read()
        self._first_norm = scope.norm("first_norm") if class_row else None
        self._blocks = [Block(ops, own, index) for index in range(self._vision.depth)]
        self._projector = [Linear(scope, [f"projector{n}"]) for n in range(self._vision.projector_depth)]
        self._pages = -(-spec.max_length // BLOCK)
        self._cache = ops.kv_cache(self._pages, max(1, self._vision.depth), spec.kv_heads, spec.head_size)
        self._remembered: OrderedDict[str, np.ndarray] = OrderedDict()  # the least recently used first
        self.encoded = 0  # how many times it has run

    def rows(self, image: Image) -> np.ndarray:
        """[vision.rows, the decoder's width]. It may run a program, which ends the life of other programs' results."""
        if image.digest not in self._remembered:
            rows = self._encode(image.pixels)
            while self._remembered and len(self._remembered) * rows.nbytes >= _REMEMBERED_BYTES:
                self._remembered.popitem(last=False)
            self._remembered[image.digest] = rows
        self._remembered.move_to_end(image.digest)
        return self._remembered[image.digest]

    def _encode(self, pixels: np.ndarray) -> np.ndarray:
        vision, size = self._vision, self._vision.patch_size
        side, length = len(pixels) // size, vision.encoder.max_length
        values = (pixels[: side * size, : side * size] / 255).astype(FLOAT32)
        values = (values - np.array(vision.mean, FLOAT32)) / np.array(vision.std, FLOAT32)
        patches = values.reshape(side, size, side, size, 3).transpose(0, 2, 4, 1, 3).reshape(side * side, -1)
        program, source, result = self._program
        self._ops.write(source, np.pad(patches, [(length - len(patches), 0), (0, 0)]))
        program.run()
        self.encoded += 1
        return self._ops.read(result, slice(length - vision.rows, length))

    @cached_property
    def _program(self) -> tuple[Program, Buffer, Buffer]:
        """With its input and its result."""
        ops, vision, spec = self._ops, self._vision, self._vision.encoder
        with ops.record() as program:
            rows = ops.rows(spec.max_length)
            patches = ops.input(rows, 3 * vision.patch_size**2, Kind.FLOAT)
            positions, places = ops.input(rows, spec.hidden_size, Kind.FLOAT), ops.input(rows, 1, Kind.INT)
            plan = ops.attention_plan(rows, spec.heads, spec.kv_heads, spec.head_size, self._pages, causal=False)
            batch = Batch(tokens=places, positions=places, slots=places, plan=plan, wanted=places)
            hidden = self._patches(patches, None, residual=positions)
            if self._first_norm:
                ops.norm_in_place(hidden, self._first_norm, 0)
            for block in self._blocks:
                hidden = block(hidden, batch, self._cache, wanted_only=False)
            for linear in self._projector[:-1]:
                hidden = linear(hidden, None, activation=vision.projector_activation, kind=Kind.OPERAND)
            hidden = self._projector[-1](hidden, None, scale=self._scale)
        ops.write(positions, self._positions)
        ops.write(places, np.arange(spec.max_length, dtype=np.int32)[:, None])
        ops.write_plan(plan, [Chunk(0, spec.max_length, 0, range(self._pages))], None)
        return program, patches, hidden
