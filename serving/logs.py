"""The log's form, the same in every process of the server."""

import logging
from pathlib import Path

LOG = Path("logs/kiln-serve.log")  # Of a server in the background.
NOT_COMPILED = "kiln does not compile the model:"


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("torchkiln.serve").setLevel(logging.INFO)
