"""What a device's own order of summation costs, beside the same work in one chain."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import onnx

import fakelowp as fl
from benchmarks.harness import Race, normal
from fakelowp.orders import Blocks, Lanes, Order, Parts

DEPTH, COLUMNS = 4096, 512

SPLITS = {
    "4 parts in float32": Parts(4, tile=64),
    "4 parts, serial": Parts(4, tile=64, accumulator="bf16"),
    "4 parts, workspace": Parts(4, tile=64, partial="bf16"),
    "4 parts, sliced": Parts(4, tile=64, accumulator="bf16", each=Lanes(2, run=32)),
    "tiles in turn to 4 parts, promoted": Lanes(4, run=64, each=Blocks(128)),
    "promoted every 128": Blocks(128),
}


def against_one_chain(name: str, profile: str, node: str, rows: int, **orders: Order) -> Race:
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> g (float[m, k] x) => (y) {{ y = {node} }}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(DEPTH, COLUMNS), "w"))
    plain, feeds = fl.get_profile(profile), {"x": normal(rows, DEPTH)}
    ours, peer = (fl.Session(model, profile=p) for p in (replace(plain, **orders), plain))
    runs = partial(ours.run, None, feeds), partial(peer.run, None, feeds)
    return Race(f"{profile}, {rows} x {DEPTH}, {name}", runs[0], "one chain", runs[1])


def races() -> Iterator[Race]:
    for rows in 256, 1:
        for name, order in SPLITS.items():
            product = "h100-bf16", "MatMul(x, w)", rows
            yield against_one_chain(name, *product, products=order)
        product = "bf16-acc32", "MatMul(x, w)", rows
        yield against_one_chain("4 parts", *product, products=Parts(4))
        yield against_one_chain("64 lanes", *product, products=Lanes(64, combine="halves"))
    warp = Lanes(32, combine="halves")
    yield against_one_chain("Softmax in 32 lanes", "bf16-acc32", "Softmax(x)", 256, sums=warp)
