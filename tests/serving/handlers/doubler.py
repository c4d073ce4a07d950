"""For the envelopes, which hand over examples in place of rows."""


def handle(data, context):
    return data and [[2 * x for x in (each["data"] if isinstance(each, dict) else each)] for each in data]
