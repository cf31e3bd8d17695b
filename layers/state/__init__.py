"""Layers that keep a state of fixed size for each request, in place of a cache that grows. They have no forward."""
