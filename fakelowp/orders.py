"""Orders of summation, for a profile's `sums` and `products`."""

from fakelowp.arithmetic.orders import (
    Blocks,
    Cascade,
    Halves,
    Lanes,
    Neighbours,
    Order,
    Parts,
    Sequential,
)

__all__ = ["Blocks", "Cascade", "Halves", "Lanes", "Neighbours", "Order", "Parts", "Sequential"]
