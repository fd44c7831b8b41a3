"""Training on the eager routes, beside PyTorch's own."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from fakelowp.torch.eager.planning import cache

from support.pytorch import EMULATE, TORCH, assert_all_same_bits, differ


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(16, 16), nn.Linear(16, 16, bias=False)
        # At ReLU's kink, one last bit would change a gradient, and the runs would drift apart.
        self.layer = nn.TransformerEncoderLayer(
            16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.norm = nn.RMSNorm(16)
        self.embedding.weight = self.head.weight

    def forward(self, tokens):
        future = nn.Transformer.generate_square_subsequent_mask(7, tokens.device)
        hidden = self.layer(self.embedding(tokens[:, :-1]), future, is_causal=True)
        return F.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), tokens[:, 1:].flatten())


def train(route, model, steps, fused):
    """The losses and GradScaler's scales. It starts so high that the first steps overflow."""
    tokens = (torch.arange(4)[:, None] + 3 * torch.arange(8)).remainder(16).to(route.device)
    losses, scales = [], []
    with route.using("h100") as prepare:
        model, scaler = prepare(model), torch.amp.GradScaler(route.device, 2.0**20)
        optimizer = optim.AdamW(model.parameters(), 0.02, fused=fused)
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(route.device, torch.float16):
                loss = model(tokens)
            scaler.scale(loss).backward()
            if not fused:  # A fused optimizer unscales by itself.
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
            scales.append(scaler.get_scale())
    return losses, scales


@pytest.mark.parametrize("fused", [False, True])
def test_a_transformer_trains_under_autocast_as_in_pytorch(eager_route, fused):
    model = LanguageModel()
    losses, scales = train(eager_route, model, 16, fused)
    expected_losses, expected_scales = train(TORCH, model, 16, fused)
    assert scales == expected_scales
    assert scales[:2] == [2.0**19, 2.0**18]
    assert losses[0] == losses[1]  # The step that overflowed was skipped.
    assert losses == pytest.approx(expected_losses, abs=0.01)
    assert losses[-1] < losses[0] / 4
    if eager_route != EMULATE:
        assert (losses, scales) == train(EMULATE, model, 16, fused)


OPTIMIZERS = {
    "adam": optim.Adam,
    "adamw-foreach": partial(optim.AdamW, foreach=True, amsgrad=True),
    "sgd-foreach": partial(optim.SGD, foreach=True, momentum=0.9, weight_decay=0.1),
    "rmsprop": partial(optim.RMSprop, centered=True),
    "adam-fused": partial(optim.Adam, fused=True, weight_decay=0.1, maximize=True),
    "adamw-fused": partial(optim.AdamW, fused=True, amsgrad=True, weight_decay=0.1),
    "sgd-fused": partial(optim.SGD, fused=True),
    "nesterov-fused": partial(optim.SGD, fused=True, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adagrad-fused": partial(optim.Adagrad, fused=True, lr_decay=0.1, weight_decay=0.1),
}


def optimized(route, profile, make, steps, dtype=torch.float32):
    """Parameters after some steps with a falling rate. One gradient is tiny, and one is zero."""
    torch.manual_seed(0)
    starts = [torch.randn(shape).to(dtype) for shape in ((4, 8), ())]
    gradients = [[torch.randn_like(x) for x in starts] for _ in range(steps)]
    for matrix, _ in gradients:
        matrix[0, :2] = torch.tensor([1e-5, 0])
    with route.using(profile):
        parameters = [nn.Parameter(x.to(route.device)) for x in starts]
        optimizer = make(parameters, lr=0.1)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in gradients:
            for parameter, gradient in zip(parameters, step, strict=True):
                parameter.grad = gradient.to(route.device)
            optimizer.step()
            schedule.step()
        return [parameter.detach().cpu() for parameter in parameters]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_keep_float32_weights_in_float32(eager_route, name):
    actual, expected = (optimized(r, "h100", OPTIMIZERS[name], 3) for r in (eager_route, TORCH))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["adam", "sgd-foreach", "adamw-fused"])
def test_later_steps_need_no_new_plans(eager_route, name, monkeypatch):
    made, plan = [], cache.Plan
    monkeypatch.setattr(cache, "Plan", lambda *arguments: made.append(1) or plan(*arguments))
    optimized(eager_route, "h100", OPTIMIZERS[name], 2)
    in_two_steps = len(made)
    optimized(eager_route, "h100", OPTIMIZERS[name], 5)
    assert len(made) == 2 * in_two_steps > 0


def test_a_fused_step_rounds_once(eager_route):
    make = OPTIMIZERS["adamw-fused"]

    def widened(parameters, lr):
        optimizer = make(parameters, lr=lr)

        def widen(*_):
            for parameter in parameters:
                parameter.data = parameter.data.float()
                parameter.grad.data = parameter.grad.data.float()

        optimizer.register_step_pre_hook(widen)
        return optimizer

    expected = [x.bfloat16() for x in optimized(TORCH, "", widened, 1, torch.bfloat16)]
    assert_all_same_bits(optimized(eager_route, "h100", make, 1, torch.bfloat16), expected)
    separate = partial(make, fused=False)
    assert differ(optimized(eager_route, "h100", separate, 1, torch.bfloat16), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_cast_profile_does_not_stall_the_count_of_steps(eager_route, fused):
    with eager_route.using("bf16-acc32"):
        weight = nn.Parameter(torch.ones(2, device=eager_route.device))
        weight.grad = torch.ones_like(weight)
        optimizer = optim.Adam([weight], fused=fused)
        optimizer.step()
        count = optimizer.state[weight]["step"].fill_(256)
        optimizer.step()
        assert count.item() == 257


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("norm", [2, "inf"])
def test_clipping_gradients(eager_route, foreach, norm):
    def clipped(*gradients):
        parameters = [nn.Parameter(torch.zeros_like(x)) for x in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return nn.utils.clip_grad_norm_(parameters, 0.5, norm, foreach=foreach), gradients

    inputs = torch.randn(3, 4), torch.randn(5)
    torch.testing.assert_close(*(r.run("h100", clipped, *inputs) for r in (eager_route, TORCH)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(eager_route, reentrant):
    def block(x, weight):
        return F.dropout(F.rms_norm(F.silu(x @ weight), (8,)), 0.3)

    def run(wrap):
        def program(x, weight):
            with torch.autocast(x.device.type, torch.bfloat16):
                return wrap(block, x, weight)

        return eager_route.run("h100", program, *inputs, backward=True)

    inputs = [torch.randn(8, 8, requires_grad=True) for _ in range(2)]
    expected = run(lambda f, *arguments: f(*arguments))
    assert_all_same_bits(run(partial(checkpoint, use_reentrant=reentrant)), expected)


def test_second_derivatives(eager_route):
    def penalty(x):
        y = F.scaled_dot_product_attention(x, F.rms_norm(x, (4,), x[0, 0]), F.silu(x))
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)

    x = torch.randn(2, 3, 4, requires_grad=True)
    actual, expected = (r.run("h100", penalty, x, backward=True) for r in (eager_route, TORCH))
    torch.testing.assert_close(actual, expected)
    cast = eager_route.run("bf16-acc32", penalty, x, backward=True)
    assert_all_same_bits(cast, [y.bfloat16().float() for y in cast])
