"""The log's form, the same in every process of the server."""

import logging

NOT_COMPILED = "kiln does not compile the model:"  # `serve-tune` looks for it.


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("torchkiln.serve").setLevel(logging.INFO)
