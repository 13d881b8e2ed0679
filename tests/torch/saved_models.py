"""Models with dense layers and other state, and saves of them."""

import copy

import numpy as np
import torch
from torch import nn

import tierstore as ts
from tests.stores import two_tiers
from tierstore.torch import save, tier

IDS = torch.tensor([[1, 2, 3], [50, 99, 7]])


class Model(nn.Module):
    def __init__(self, rows=100, dim=16, hidden=8):
        super().__init__()
        self.a, self.b = nn.EmbeddingBag(rows, dim, mode="sum"), nn.Embedding(rows, dim)
        self.top = nn.Sequential(
            nn.Linear(2 * dim, hidden), nn.BatchNorm1d(hidden), nn.Dropout(), nn.Linear(hidden, 1)
        )
        self.top[1].running_mean.normal_()
        self.register_buffer("shift", torch.arange(1.0, 2.0), persistent=False)
        self.scale = torch.full((1,), 3.0)

    def forward(self, ids, between=lambda: None):
        first = self.a(ids)
        between()
        return self.scale * self.top(torch.cat([first, self.b(ids[:, 0])], 1)) + self.shift


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.small = nn.Embedding(100, 4), nn.Embedding(100, 2)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("narrow", torch.randn(3, 2).to(torch.bfloat16).T)
        self.register_buffer("flags", torch.rand(5) > 0.5)
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state

    def forward(self, ids):
        return self.second(self.first(self.table(ids))) + self.small(ids)[..., :1]


class Version:
    """A save of a new model, and what that model answered before it was tiered."""

    def __init__(self, path, model=None, **options):
        self.path, self.model = path, (model or Model()).eval().requires_grad_(False)
        self.scores, self.state = self.model(IDS), copy.deepcopy(self.model.state_dict())
        with tier(self.model, **options):
            self.label = save(self.model, path)


def own(version, name):
    return ts.Store.open(version.path, two_tiers(), share=name)


def ones(dim=16, rows=100):
    return np.ones((rows, dim), np.float32)
