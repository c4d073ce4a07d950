"""The master: which models exist, with which settings. It tells the model server what to run."""
