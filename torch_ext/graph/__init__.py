"""Passes over functional ATen graphs in torch.fx."""
