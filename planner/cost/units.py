"""Sizes are bytes in data and GiB on screen."""

MIB = 2**20
GIB = 2**30
