"""Runs a compiled graph one launch at a time, to time each or to check it against eager."""
