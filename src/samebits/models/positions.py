"""What the decoder is told about each token's position. Waves are computed on the host, for all back ends alike."""

import numpy as np

from samebits import numerics
from samebits.ops.interface import Kind
from samebits.spec import Learned, ModelSpec, Rotary, Waves

_STRIDE = 512  # positions computed at a time


class PositionEncoder:
    def __init__(self, spec: ModelSpec) -> None:
        self._positions = positions = spec.positions
        if isinstance(positions, Learned):
            self.width, self.kind = 1, Kind.INT
            return
        rotary = isinstance(positions, Rotary)
        self.width, self.kind = 2 * len(positions.waves.frequencies) if rotary else spec.hidden_size, Kind.FLOAT
        self._table = np.zeros((2 if spec.switch else 1, 0, self.width), np.float32)  # [short or long, position, width]

    def encode(self, positions: np.ndarray, long: np.ndarray | int) -> np.ndarray:
        """[n, width]: rows of a learned table, rotary cosines then sines, or a vector to add to the embedding."""
        if isinstance(self._positions, Learned):
            return positions[:, None] + self._positions.offset
        known, needed = self._table.shape[1], int(positions.max()) + 1
        if needed > known:
            starts = range(known, max(needed, known * 5 // 4), _STRIDE)
            self._table = np.concatenate([self._table, *(self._rows(start) for start in starts)], axis=1)
        return self._table[long, positions]

    def of_pads(self, count: int) -> np.ndarray:
        """Pads have no position: they get zeros, or the row of a learned table that comes before the first."""
        if isinstance(self._positions, Learned):
            return np.full((count, 1), max(0, self._positions.offset - 1))
        return np.zeros((count, self.width), np.float32)

    def _rows(self, start: int) -> np.ndarray:
        scheme, positions = self._positions, np.arange(start, start + _STRIDE)
        assert not isinstance(scheme, Learned)
        if isinstance(scheme, Rotary):
            regimes = [scheme.waves, scheme.long_waves] if scheme.long_waves else [scheme.waves]
            return np.stack([np.hstack(_cos_sin(waves, positions)) for waves in regimes])
        rows = np.hstack(_cos_sin(scheme.waves, positions + scheme.offset)[::-1])
        return np.pad(rows, [(0, 0), (0, self.width - rows.shape[1])])[None]


def _cos_sin(waves: Waves, positions: np.ndarray) -> list[np.ndarray]:
    # The angle is rounded to float32, as it was when the models were trained.
    angles = positions.astype(np.float32)[:, None] * np.array(waves.frequencies, np.float32)
    return [(values * waves.amplitude).astype(np.float32) for values in numerics.cos_sin(angles)]
