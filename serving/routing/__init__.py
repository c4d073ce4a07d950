"""Takes requests from the protocols to the model servers."""
