import torch
import torch.nn.functional as F
from torch import nn

from torchkiln.torch_ext import explain


def perceptron():
    return nn.Sequential(nn.Linear(70, 200), nn.GELU(), nn.LayerNorm(200), nn.Linear(200, 130), nn.Softmax(1))


class Branching(nn.Module):
    """Pooling, a residual, a maximum and a concatenation between convolutions."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 5, padding=2), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2))
        self.inner, self.left, self.right, self.other = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(4))
        self.head = nn.Conv2d(64, 40, 1)
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        x = (self.inner(x) + x).relu()
        joined = torch.cat([torch.maximum(self.left(x), self.right(x)), self.other(x).relu()], 1)
        return self.head(F.max_pool2d(joined, 2)).mean((2, 3))


class Language(nn.Module):
    """Its output layer is its embedding table."""

    def __init__(self, words=5000):
        super().__init__()
        self.table, self.norm, self.mix = nn.Embedding(words, 66), nn.LayerNorm(66), nn.Linear(66, 66)

    def forward(self, ids):
        return F.linear(self.norm(self.mix(self.table(ids))), self.table.weight)


def layers_of(model, *args, **options):
    return explain(model, *args, options=options).layers
