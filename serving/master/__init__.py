"""The master: which models exist, with which settings, and where their instances run."""
