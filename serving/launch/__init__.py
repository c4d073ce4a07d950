"""Starts a router, a master and model servers: in one process, in several, or on Ray."""
