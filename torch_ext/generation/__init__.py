"""`Engine`: text generation with a transformers model. `building/` compiles it, and the rest runs it."""

FORMAT, VERSION = "torchkiln engine", 1
