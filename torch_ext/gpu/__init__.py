"""The Triton target: source from the loop IR, and what launches it.

Triton is imported only through `cuda` and `interpreter`, which `discovery` loads on demand.
"""
