"""Stored tensors that an engine keeps as buffers."""

from layers.loadable import Weights


class Constants(Weights):
    """Loaded and checked like any weight, but not counted among the parameters."""
