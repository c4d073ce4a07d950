"""The probe, with a line in the log for each call."""

import logging
import runpy
from pathlib import Path

probe = runpy.run_path(str(Path(__file__).with_name("probe.py")))["handle"]


def handle(data, context):
    if data:
        logging.info("heard")
    return probe(data, context)
