"""Orders, functions and attention in profile files."""

from dataclasses import replace

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.profile_files import profile_from_toml, profile_to_toml
from fakelowp.errors import ProfileError

from support.orders import random_order

HEAD = 'format_version = 2\nstorage = "fp16"\nunit = { family = "chain", input = "fp16" }\n'


def test_everything_survives_a_file(rng):
    table = fl.Table(low=-1, high=2.5, values=[0.1, np.nan, -np.inf], below=0, format="bf16")
    functions = {
        "exp": table,
        "erf": fl.Steps("y = table(x)\n y * 2", table),
        "tanh": fl.Table(key="fp16", values=rng.standard_normal(65536)),
        "sin": "acme.sin@2",
    }
    rules = [
        fl.Rule("dtype=bf16,layout=nt", functions={"exp": "accurate"}, store_flush="signed"),
        fl.Rule("length=9..,columns=4", attention=fl.Attention(), products="halves"),
        fl.Rule.keep_fp32("Softmax"),
    ]
    profiles = [replace(PROFILES["h100"], functions=functions, rules=rules), *PROFILES.values()]
    for _ in range(100):
        orders = {"sums": random_order(rng), "products": random_order(rng, in_product=True)}
        profiles.append(replace(PROFILES["fp32"], attention=fl.Attention(base=2), **orders))
    for profile in profiles:
        assert profile_from_toml(profile_to_toml(profile, explained=True)) == profile


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('sums = "lanes"', "sums must be 'chain'.*kind = 'lanes'"),
        ("sums = 16", "sums must be"),
        ("sums = { count = 16 }", "in sums: unknown kind ''"),
        ('sums = { kind = "lanes" }', "in sums: the key 'count' is missing"),
        ('sums = { kind = "lanes", count = 0 }', "in sums: count must be from 1"),
        ('sums = { kind = "lanes", count = 2, tail = "last" }', "in sums: unknown tail"),
        ('sums = { kind = "lanes", count = 2, multiple = 4 }', "in sums: rest and multiple"),
        ('sums = { kind = "cascade", size = 1 }', "in sums: size must be from 2"),
        ('sums = { kind = "halves", accumulator = "fp17" }', "in sums: accumulator"),
        (
            'products = { kind = "blocks", size = 4, each = { kind = "lanes", cont = 2 } }',
            "in products: in each: unknown key 'cont'",
        ),
        ('products = { kind = "chain", accumulator = "fp16" }', "products: the unit adds"),
        ('products = "halves"\nsplit_k = 2', "products is an order of k already"),
        ("functions.exp = { low = 0, high = 1 }", "in functions: in exp: entries"),
        ("functions.exp = { low = 1, high = 1, entries = 9 }", "in exp: low must be below high"),
        ("functions.exp = { low = 0, high = inf, entries = 9 }", "in exp: low must be below high"),
        ("functions.exp = { low = 0, high = 1e-44, entries = 9 }", "in exp: low and high are too"),
        ("functions.exp = { entries = 9 }", "in exp: low and high are needed"),
        ('functions.exp = { low = 0, high = 1, values = [1, "2"] }', "in exp: each of values"),
        (
            "functions.exp = { low = 0, high = 1, values = [1, 2], entries = 3 }",
            "leave out entries",
        ),
        ('functions.exp = { key = "fp16", values = [1] }', "in exp: values must hold"),
        ("functions.exp = 3", "functions.exp must be"),
        ('functions.expo = "accurate"', "name in functions: 'expo'"),
        ('functions.exp.steps = ["y = x +"]', "in exp: steps: in 'y = x \\+': invalid syntax"),
        ('functions.exp.steps = ["y"]', "unknown name 'y'"),
        ('functions.exp.steps = ["x ** 2"]', "x \\*\\* 2 is not among"),
        ('functions.exp.steps = ["x.real"]', "x.real is not among"),
        ('functions.exp.steps = ["print(x)"]', "unknown function 'print'"),
        ('functions.exp.steps = ["table(x)"]', "unknown function 'table'"),
        ('functions.exp.steps = ["fma(x, x)"]', "fma takes 3"),
        ('functions.exp.steps = ["round(x, 3)"]', "round takes"),
        ('functions.exp.steps = ["x", "x"]', "a step is `name = expression`"),
        ("functions.exp.steps = []", "steps must have"),
        (f'functions.exp.steps = ["{"-" * 100}x"]', "nests too deeply"),
        ('attention.direction = "up"', "in attention: unknown direction"),
        ('attention.summed = "rounded"', "in attention: summed"),
        ('load_rounding = "stochastic"', "unknown load_rounding"),
        ("load_flush = true", "unknown load_flush"),
        ('rules = [{ where = "length=9..1", sums = "halves" }]', "length is an empty range"),
        ('rules = [{ where = "rows=many", sums = "halves" }]', "rows must be a number or a range"),
        ('rules = [{ where = "length=9", divide = "exact" }]', "divide cannot depend on sizes"),
        ('rules = [{ where = "dtype=bf16", storage = "fp32" }]', "storage cannot depend on dtype"),
        ('rules = [{ where = "layout=x", sums = "halves" }]', "unknown layout"),
    ],
)
def test_a_mistake_is_refused_with_its_field(line, message):
    with pytest.raises(ProfileError, match=message):
        profile_from_toml(HEAD + line)
