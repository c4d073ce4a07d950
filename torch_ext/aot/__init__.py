"""`export` and `load`: a compiled model as one file, which runs without tracing and without the model's source."""

FORMAT, VERSION = "torchkiln program", 2
