"""The sweep of examples/tune_to_serve.py beside the same sweep without torchkiln."""
