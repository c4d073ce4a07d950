"""Takes one request through a workflow's nodes."""

import asyncio
from collections.abc import Callable

from ..config.workflow import node_model_name
from ..errors import ServingError
from ..transport.records import Workflow
from ..transport.wire import Part, Reply, error_reply
from .pending import PendingRequest
from .router import Router

Submit = Callable[[str, list[Part]], PendingRequest]  # To the model of this name.


class WorkflowRun:
    """A node starts once its parents have answered. If one fails, or the run is cancelled, the others are abandoned."""

    def __init__(self, workflow: Workflow, router: Router, submit: Submit, max_bytes: int) -> None:
        self._workflow, self._router, self._submit, self._max_bytes = workflow, router, submit, max_bytes
        self._tasks: dict[str, asyncio.Task[Reply]] = {}

    async def results(self, parts: list[Part]) -> dict[str, Reply]:
        """Of the nodes that have no children."""
        spec = self._workflow.spec
        self._tasks = {name: asyncio.create_task(self._run_node(name, parts)) for name in spec.nodes}
        try:
            await asyncio.gather(*self._tasks.values())
        finally:
            for task in self._tasks.values():
                task.cancel()
        return {name: self._tasks[name].result() for name in spec.leaves}

    async def _run_node(self, name: str, parts: list[Part]) -> Reply:
        node, model = self._workflow.spec.nodes[name], node_model_name(self._workflow.name, name)
        if parents := node.parents:
            # Without a media type, so that the handler gets bytes, as in TorchServe.
            parts = [(each if len(parents) > 1 else "body", "", (await self._tasks[each]).body) for each in parents]
        attempts = 1
        while (reply := await self._attempt(model, parts, node.settings.timeout_ms)).is_error:
            cause = reply.body.decode(errors="replace")
            if reply.status < 500:  # A refusal, which another attempt would get too.
                raise ServingError(f"The node {name} refused the request: {cause}", reply.status)
            if attempts > self._retries(model, node.settings.retry_attempts):
                raise ServingError(f"Error executing {name}, in {attempts} attempt{'s' * (attempts > 1)}: {cause}")
            attempts += 1
        return reply

    def _retries(self, model: str, asked: int | None) -> int:
        """Unless the specification asks for more, a handler that is not idempotent runs a request at most once."""
        if asked is not None:
            return asked
        return int(self._router.replica_sets[self._router.registry.find(model).key].is_idempotent)

    async def _attempt(self, model: str, parts: list[Part], timeout_ms: int) -> Reply:
        try:
            async with asyncio.timeout(timeout_ms / 1000):
                with self._submit(model, parts) as pending:
                    return await self._whole_reply(pending)
        except TimeoutError:
            return error_reply(504, f"It gave no answer within timeout-ms, {timeout_ms}.")

    async def _whole_reply(self, pending: PendingRequest) -> Reply:
        """A stream's chunks are joined."""
        first = reply = await pending.next_reply()
        chunks, size = [reply.body], len(reply.body)
        while pending.has_more and not reply.is_error:
            chunks.append((reply := await pending.next_reply()).body)
            if (size := size + len(reply.body)) > self._max_bytes:
                return error_reply(507, f"Its stream is larger than max_response_size, {self._max_bytes:,} bytes.")
        return reply if reply.is_error else Reply(first.status, b"".join(chunks), first.headers)
