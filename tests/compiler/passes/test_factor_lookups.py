"""Products with the rows of a small embedding table."""

import numpy as np
import pytest
from oracle import compare, normal, sample

import gradkiln as gk
from gradkiln import nn, optim

TOKENS = np.random.default_rng(0).integers(5, size=(6, 7))
ARRANGEMENTS = [
    lambda rows: rows.transpose(0, 1),
    lambda rows: rows,
    lambda rows: rows.reshape(3, 2, 7, 42).permute(2, 0, 1, 3).reshape(21, 2, 42),
    lambda rows: rows.reshape(42, 42).T,  # The product sums over the tokens.
    lambda rows: rows.reshape(6, 42, 7).transpose(1, 2),  # The rows are cut up.
]


@pytest.mark.parametrize("arrange", sample(ARRANGEMENTS, 3))
def test_values_and_gradients(arrange):
    def layer(api, tokens, table, weight):
        return arrange(api.F.embedding(tokens, table)) @ weight

    compare(layer, TOKENS, normal(5, 42), normal(42, 9), eager=False)


@pytest.mark.parametrize("spoiled", ["table", "weight"])
def test_rows_that_are_not_looked_up_take_no_part(spoiled):
    table, weight = normal(8, 42), normal(42, 9)
    if spoiled == "table":
        table[5], table[7, 1] = np.nan, np.inf
    else:
        weight[1, 2] = np.nan
    compare(lambda api, tokens, table, w: api.F.embedding(tokens, table) @ w, TOKENS, table, weight, eager=False)


def test_the_work_of_a_step_follows_the_size_of_the_table():
    model = nn.Sequential(nn.Embedding(5, 42), nn.Linear(42, 9))
    trainer = gk.Trainer(model, lambda model, x: model(x).tanh().sum(), optim.SGD(model.parameters(), 0.1))
    assert trainer.plan(TOKENS).flops == 3 * 2 * 5 * 42 * 9
