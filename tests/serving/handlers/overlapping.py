"""Handlers whose requests overlap or belong together, one for each setting."""

import asyncio
import logging
import os
import threading
import time
from collections import Counter
from pathlib import Path

from torchkiln.serving import route

meeting = threading.Barrier(3)
counts, left = Counter(), {}


def threads(rows, context):
    if rows is None:
        return None
    order = rows[0]["body"]
    if "meet" in order:
        meeting.wait(20)
    if "note" in order:
        with open(order["note"], "a") as file:
            file.write(f"{os.getpid()}\n")
    if "until_abandoned" in order:
        context.on_abandoned((gone := threading.Event()).set)
        Path(order["until_abandoned"]).write_text(str(gone.wait(30)))
    for _ in range(order.get("crawl", 0)):
        time.sleep(0.1)
        context.keep_alive()
    if "exit" in order:
        raise SystemExit
    return [[context.get_request_header(0, "name"), os.getpid()]]


class Waiter:
    def initialize(self, context):
        self.meeting = asyncio.Barrier(3)

    async def handle(self, rows, context):
        if "exit" in rows[0]["body"]:
            raise SystemExit
        try:
            await self.meeting.wait()
        except asyncio.CancelledError:
            Path(rows[0]["body"]["cancelled"]).touch()
            raise
        logging.info("They have met.")
        return [context.get_request_header(0, "name")]


def steps(rows, context):
    """Counts down. Each chunk tells the size of its batch."""
    if rows is None:
        return None
    time.sleep(0.005)
    for request, row in zip(context.request_ids.values(), rows):
        left[request] = left.get(request, row["body"]["from"]) - 1
    context.stopping_criteria = [lambda result: result.startswith("0/")] * len(rows)
    return [f"{left[request]}/{len(rows)} " for request in context.request_ids.values()]


def sequences(rows, context):
    results = []
    for index, row in enumerate(rows or ()):
        counts[name := context.get_sequence_id(index)] += 1
        if "end" in row["body"]:
            context.set_response_header(index, context.header_key_sequence_end, name)
        time.sleep(row["body"].get("sleep", 0))
        names = [context.get_sequence_id(each) for each in range(len(rows))]
        starts = context.get_request_header(index, context.header_key_sequence_start)
        results.append({"count": counts[name], "pid": os.getpid(), "batch": names, "starts": starts})
    return results


class Routed:
    def handle(self, rows, context):
        return ["predicted"] * len(rows)

    @route("labels", "GET")
    def labels(self, row, context):
        return {"limit": int(row["limit"])}

    @route("/labels/new/", ["put"])
    async def add(self, row, context):
        return row["body"]
