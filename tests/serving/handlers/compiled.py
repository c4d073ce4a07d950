"""Reports how much has been compiled."""

import os

import torch
from torch._dynamo.utils import counters

from torchkiln.serving import BaseHandler


class Compiled(BaseHandler):
    def initialize(self, context):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
        super().initialize(context)

    def postprocess(self, data):
        facts = {"graphs": counters["stats"]["unique_graphs"], "batch": len(data), "threads": torch.get_num_threads()}
        return [{"y": y, "pid": os.getpid(), **facts} for y in data.tolist()]
