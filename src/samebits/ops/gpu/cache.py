"""The KV cache's memory: [page, layer, KV head, keys or values, BLOCK, head size]."""

import torch

from samebits.numerics import BLOCK

_FIRST_PAGES = 16


class Cache:
    def __init__(
        self,
        pages: int,
        layers: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        place: torch.device,
        grows: bool,
    ) -> None:
        self.layers, self.kv_heads, self.head_size, self._limit = layers, kv_heads, head_size, pages
        shape = (min(pages, _FIRST_PAGES) if grows else pages, layers, kv_heads, 2, BLOCK, head_size)
        self.tensor = torch.zeros(shape, dtype=dtype, device=place)

    @property
    def is_whole(self) -> bool:
        return len(self.tensor) == self._limit

    def reach(self, page: int) -> None:
        """Grow to hold this page. That moves `tensor`."""
        if page >= len(self.tensor):
            old = self.tensor
            self.tensor = old.new_zeros((min(self._limit, max(page + 1, 2 * len(old))), *old.shape[1:]))
            self.tensor[: len(old)] = old
