"""The server's and the models' settings, under TorchServe's names."""
