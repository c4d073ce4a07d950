"""The HTTP APIs, on FastAPI."""
