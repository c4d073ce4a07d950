"""Models with the outputs that the image handlers expect."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 6)

    def forward(self, images):
        return self.linear(images[:, :, 100, 100])


class Segmenter(nn.Module):
    def forward(self, images):
        return {"out": images[:, :, ::56, ::56]}


class Detector(nn.Module):
    def forward(self, images):
        labels, scores = torch.tensor([4, 1, 2]), torch.tensor([0.9, 0.2, 0.5])
        return [{"boxes": image[:, 0, :4], "labels": labels, "scores": scores} for image in images]
