"""`torchkiln serve-tune`: the settings under which a handler answers the most requests within a latency target."""
