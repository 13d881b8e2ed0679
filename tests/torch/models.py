"""A model with a table of each kind, and dense layers before and after them."""

import torch
from torch import nn


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids).to(self.weight.dtype)


class Model(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        with torch.device(device):
            self.first = nn.Linear(8, 8)
            self.bag, self.rows = nn.EmbeddingBag(50, 8), Doubled(40, 8)
            self.last = nn.Linear(8, 1)
        self.eval()

    def forward(self, ids):
        return self.last(self.first(self.bag(ids)) + self.rows(ids).sum(1))
