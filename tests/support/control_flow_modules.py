"""Modules with torch.cond, while_loop, scan and map."""

import torch
from torch import nn
from torch._higher_order_ops.map import map as torch_map
from torch._higher_order_ops.scan import scan


class Model(nn.Module):
    """With `plain`, it uses Python's own control flow."""

    plain = False

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def cond(self, predicate, if_true, if_false, x):
        if self.plain:
            return (if_true if predicate else if_false)(x)
        return torch.cond(predicate, if_true, if_false, (x,))

    def while_loop(self, goes_on, body, *state):
        if not self.plain:
            return torch.while_loop(goes_on, body, state)
        while goes_on(*state):
            state = body(*state)
        return state


class Branches(Model):
    def forward(self, x):
        y = self.cond(x.sum() > 0, lambda x: {"y": self.a(x).tanh()}, self.other, x * 1.1)
        return y["y"] * 1.3

    def other(self, x):
        return {"y": self.b(x) / 3}


class Loops(Model):
    """A negative input makes no iteration."""

    def forward(self, x):
        def body(i, y):
            return i + 1, self.cond(i % 2 == 0, self.a, lambda y: self.b(y) * 0.7, y).tanh()

        count = (x.sum() > 0) * 3
        return self.while_loop(lambda i, _: i < count, body, torch.zeros_like(count), x * 1.1)[1]


class Scans(Model):
    def forward(self, x):
        def step(h, row):
            return (self.a(h) + row).tanh(), h * row

        h, rows = torch.ones_like(x[0]), []
        if not self.plain:
            h, y = scan(step, h, x)
            return h, torch_map(lambda row: self.b(row), y)
        for row in x:
            h, y = step(h, row)
            rows.append(y)
        return h, torch.stack([self.b(row) for row in rows])


def plain(model):
    twin = type(model)().to(model.a.weight.dtype)
    twin.load_state_dict(model.state_dict())
    twin.plain = True
    return twin


def inputs(dtype=torch.float32, rows=3):
    x = torch.rand(rows, 4, dtype=dtype) + 0.1
    return x, -x
