"""The HTTP APIs. They are plain ASGI, since a framework's request objects cost as much as a small model."""
