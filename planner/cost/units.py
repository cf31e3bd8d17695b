"""Sizes are bytes in data and GiB on screen."""

MIB = 2**20
GIB = 2**30


def gib(size: float) -> str:
    return f"{size / GIB:,.2f} GiB"


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)
