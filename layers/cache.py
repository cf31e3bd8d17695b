"""What a layer remembers between steps, on one rank."""

from __future__ import annotations

from typing import Literal, NamedTuple

from layers.cuts import Heads

CacheKind = Literal["full", "sliding", "chunked", "latent", "state", "none"]


class Cache(NamedTuple):
    """`copies` ranks of an attention replica hold the same bytes. `window` bounds a sliding or chunked cache."""

    kind: CacheKind
    heads: Heads
    bytes_per_token: int = 0
    state_bytes: int = 0
    window: int | None = None
    copies: int = 1
