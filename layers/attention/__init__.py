"""Attention layers. Each returns a partial sum over its attention group, which the block around it completes."""
