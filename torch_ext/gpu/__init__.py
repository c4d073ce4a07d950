"""The Triton target: source from the loop IR, and what launches it. Only `cuda` and `interpreter` import Triton."""
