"""Decides what is stored, in which layout, and what shares a kernel."""
