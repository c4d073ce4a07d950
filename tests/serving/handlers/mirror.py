"""Gives Open Inference inputs back."""


def handle(data, context):
    return data and [row.inputs for row in data]
