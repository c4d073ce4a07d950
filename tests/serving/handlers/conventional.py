"""Finds its input as most of TorchServe's handlers do, and appends whether the first element is positive."""


def handle(data, context):
    inputs = [row.get("data") or row.get("body") for row in data or ()]
    return [[*each.tolist(), 1 if each[:1] > 0 else 0] for each in inputs]
