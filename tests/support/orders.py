"""Random orders of summation."""

from fakelowp import orders


def random_order(rng, depth=2, in_product=False):
    """In a product, a chain of terms has no accumulator of its own."""

    def pick(*options):
        return options[rng.integers(len(options))]

    common = {"accumulator": pick(None, None, None, "fp32", "fp16", "bf16")}
    kind = pick(*["chain", "tree", "cascade"], *["lanes", "lanes", "blocks", "parts"] * depth)
    if kind == "chain":
        return orders.Sequential(**{} if in_product else common)
    if kind == "tree":
        return pick(orders.Halves, orders.Neighbours)(**common)
    if kind == "cascade":
        return orders.Cascade(pick(2, 3, 16), pick(0, 0, 1, 2, 3), **common)
    common |= {
        "each": random_order(rng, depth - 1, in_product),
        "combine": random_order(rng, depth - 1),
        "partial": pick(None, None, "bf16"),
        "start_joins": pick("combine", "first"),
    }
    if kind == "blocks":
        return orders.Blocks(pick(1, 3, 16, 64, 100), **common)
    if kind == "parts":
        return orders.Parts(pick(1, 2, 3, 7), tile=pick(1, 5, 64), **common)
    tail = pick("dealt", "first_lane", "before", "after")
    if tail != "dealt":
        common |= {"rest": random_order(rng, depth - 1, in_product), "multiple": pick(0, 0, 5, 16)}
    return orders.Lanes(pick(1, 2, 3, 8, 32), run=pick(1, 1, 2, 3, 64), tail=tail, **common)
