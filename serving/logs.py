"""The log's form, the same in every process of the server."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("torchkiln.serve").setLevel(logging.INFO)
