"""A class handler, as TorchServe's users write them."""

import torch
from ts.torch_handler.base_handler import BaseHandler


class Steps(BaseHandler):
    def preprocess(self, data):
        return torch.tensor([row.get("data") or row.get("body") for row in data])

    def get_insights(self, tensor, inputs, target):
        return [[inputs, target, self.mapping["1"], str(self.get_device()), self.initialized]]

    def describe_handle(self):
        return {"features": 3}
