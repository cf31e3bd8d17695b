"""From a pool's bytes to tokens and requests, as each engine carves it up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from layers.cuts import ceil_div
from planner.cost.gpus import Gpu
from planner.cost.settings import GRAPHS_IN_BUDGET, MEASURED_POOL, Settings
from planner.cost.shapes import Cache, ModelShape

_STATE_SHARE = 0.9 / 1.9  # --mamba-full-memory-ratio
_STATE_SLOTS = 5  # that a running request ties up in SGLang with prefix caching and overlapped scheduling
_WINDOW_RATIO = 0.8  # --swa-full-tokens-ratio
_WINDOW_RATIOS = {"deepseek_v4": 0.1}
_ONE_POOL_ON_HOPPER = ("gemma3", "gemma3_text")  # FlashAttention 3 turns their window pool off


class Pool(Protocol):
    """One rank's cache. `size` is the pool's bytes, and `length` a request's tokens."""

    reserved: int

    def request_bytes(self, length: int) -> int: ...

    def tokens(self, size: int, length: int) -> int:
        """The figure that the engine logs."""


def open_pool(caches: Sequence[Cache], settings: Settings, model: ModelShape, card: Gpu) -> Pool | None:
    """None where the rank caches nothing."""
    caches = [cache for cache in caches if cache.bytes_per_token or cache.state_bytes]
    if not caches:
        return None
    return _SglangPool(caches, model, card) if settings.engine == "sglang" else _VllmPool(caches, settings)


def pool_needed(pool: Pool, length: int, requests: int) -> int:
    return pool.reserved + requests * pool.request_bytes(length)


def pool_requests(pool: Pool, size: int, length: int) -> int:
    return max(0, size - pool.reserved) // pool.request_bytes(length)


class _VllmPool:
    """Layers are cut into equal groups of one kind, and every group draws blocks from one pool."""

    def __init__(self, caches: Sequence[Cache], settings: Settings) -> None:
        current = settings.version >= MEASURED_POOL
        self._nominal = settings.version < GRAPHS_IN_BUDGET
        self._in_flight = settings.batch_tokens * (settings.layout.pp + 1 if current else 1)
        self._state_blocks = 2 if current else 1  # prefix caching, now on by default, keeps one more

        kinds: dict[tuple[str, int | None], list[Cache]] = {}
        for cache in caches:
            kinds.setdefault((cache.kind, cache.window), []).append(cache)
        counts = {kind: sum(cache.layers for cache in alike) for kind, alike in kinds.items()}
        fewest, most = min(counts.values()), max(counts.values())
        group = most if most < 1.5 * fewest else fewest

        self._block = (64 if current else 16) * settings.layout.dcp
        page = self._block * max(cache.bytes_per_token for cache in caches)
        if state := max(cache.state_bytes for cache in caches):
            growth = ceil_div(state, round(page)) if page else 1
            self._block, page = self._block * growth, max(page * growth, state)
        self.reserved = round(group * page)
        # For each kind, the bytes of one block in all its layers, padding layers included.
        self._costs = {}
        for kind, alike in kinds.items():
            mean = sum(cache.layers * cache.bytes_per_token for cache in alike) / counts[kind]
            self._costs[kind] = round(ceil_div(counts[kind], group) * group * (mean * self._block or page))

    def request_bytes(self, length: int) -> int:
        return sum(cost * self._blocks(kind, window or 0, length) for (kind, window), cost in self._costs.items())

    def tokens(self, size: int, length: int) -> int:
        if self._nominal:  # as if every layer kept every token
            return size // sum(self._costs.values()) * self._block
        return size // self.reserved * self.reserved * length // self.request_bytes(length)

    def _blocks(self, kind: str, window: int, length: int) -> int:
        if kind == "state":
            return self._state_blocks
        if kind == "sliding":
            return ceil_div(min(window - 1 + self._in_flight, length), self._block) + 1
        return ceil_div(min(window + self._in_flight, length) if kind == "chunked" else length, self._block)


class _SglangPool:
    """Fixed shares: state first, then window layers in a set ratio to full ones."""

    reserved = 0

    def __init__(self, caches: Sequence[Cache], model: ModelShape, card: Gpu) -> None:
        full = sum(cache.layers * cache.bytes_per_token for cache in caches if not cache.window)
        windowed = sum(cache.layers * cache.bytes_per_token for cache in caches if cache.window)
        split = full and windowed and not (card.hopper and model.family in _ONE_POOL_ON_HOPPER)
        self._ratio = _WINDOW_RATIOS.get(model.family, _WINDOW_RATIO) if split else 1.0
        self._window = max(cache.window or 0 for cache in caches)
        self._state = sum(cache.layers * cache.state_bytes for cache in caches)
        # The pool's bytes that go with each token of the full layers.
        self._cell = (full + self._ratio * windowed) / (1 - _STATE_SHARE if self._state else 1)

    def request_bytes(self, length: int) -> int:
        tokens = max(length, min(length, self._window) / self._ratio)
        return round(max(tokens * self._cell, _STATE_SLOTS * self._state / _STATE_SHARE))

    def tokens(self, size: int, length: int) -> int:
        return int(size // self._cell) if self._cell else pool_requests(self, size, length) * length
