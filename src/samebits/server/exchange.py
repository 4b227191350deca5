"""One generation request, from its admission to its last byte or its client's departure."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samebits.server.bodies import Asked, ChatBody
from samebits.server.dispatcher import Dispatcher, Ticket
from samebits.server.failures import ApiError
from samebits.server.preparing import count_choices, prepare
from samebits.server.progress import Cursor, Delta
from samebits.server.replies import ChatWriter, CompletionWriter, Writer, event
from samebits.server.served import Served
from samebits.server.settings import Settings
from samebits.server.worker import Mark

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_INLINE_TOKENS = 256  # a larger piece of a stream is written on another thread, so that other streams go on
_WRITE_BYTES = 1 << 16  # the timeout is for each write, so a large backlog does not count against a reader


@dataclass(frozen=True)
class Service:
    served: Served
    settings: Settings
    dispatcher: Dispatcher


class Exchange(Response):
    """Until its first byte, an error is raised to the application's handlers. After that it is an event."""

    def __init__(self, service: Service, body: Asked) -> None:
        super().__init__()
        self._served, self._settings, self._dispatcher = service.served, service.settings, service.dispatcher
        self._asked, self._arrived, self._context = body, time.perf_counter(), service.served.llm.context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._served.adapter(self._asked.model)
        with self._dispatcher.place_for(count_choices(self._asked, self._settings.limits)):
            answering, leaving = (
                asyncio.create_task(self._answer(scope, receive, send)),
                asyncio.ensure_future(receive()),
            )
            leaving.add_done_callback(lambda _: answering.cancel())  # the body has been read: only a disconnect is left
            try:
                await answering
            except asyncio.CancelledError:
                if not leaving.done():
                    raise
            finally:
                leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket, writer = await asyncio.to_thread(self._prepare)
        outcome = "abandoned"
        try:
            with self._dispatcher.running(ticket):
                if self._asked.stream:
                    outcome = await self._stream(ticket, writer, send)
                else:
                    text = await asyncio.to_thread(writer.whole, self._deltas(await self._changes(ticket)))
                    outcome = "done"
                    await Response(text, media_type="application/json")(scope, receive, send)
        except ApiError:
            outcome = "failed"
            raise
        finally:
            self._log(ticket, writer, outcome)

    def _prepare(self) -> tuple[Ticket, Writer]:
        body, served = self._asked, self._served
        jobs = prepare(body, served, self._settings.limits)
        writer = (ChatWriter if isinstance(body, ChatBody) else CompletionWriter)(body, jobs, served)
        return Ticket(jobs, body.n, body.stream, self._arrived), writer

    async def _stream(self, ticket: Ticket, writer: Writer, send: Send) -> str:
        async def write(text: str, more: bool = True) -> None:
            data = text.encode()
            for start in range(0, len(data), _WRITE_BYTES):
                end = start + _WRITE_BYTES
                async with asyncio.timeout(self._settings.limits.client_timeout):
                    await send(
                        {"type": "http.response.body", "body": data[start:end], "more_body": more or end < len(data)}
                    )

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            try:
                is_last = False
                while not is_last:
                    changes = await self._changes(ticket)
                    is_last, deltas = not ticket.unfinished, self._deltas(changes)
                    is_small = sum(cursor.backlog(mark) for cursor, mark in changes) <= _INLINE_TOKENS
                    if text := writer.chunks(deltas) if is_small else await asyncio.to_thread(writer.chunks, deltas):
                        await write(text)
                ending, outcome = writer.last_chunk(), "done"
            except ApiError as error:
                ending, outcome = event(error.body), "failed"
            await write(ending + "data: [DONE]\n\n", more=False)
        except TimeoutError:
            return "not read"
        return outcome

    async def _changes(self, ticket: Ticket) -> list[tuple[Cursor, Mark]]:
        await ticket.wake.wait()
        if ticket.unfinished:
            self._dispatcher.check_alive()
        return ticket.take_changes()

    def _deltas(self, changes: list[tuple[Cursor, Mark]]) -> Iterator[Delta]:
        return (delta for cursor, mark in changes for delta in cursor.read(mark, self._context))

    def _log(self, ticket: Ticket, writer: Writer, outcome: str) -> None:
        usage, seconds = writer.usage, time.perf_counter() - self._arrived
        line = f"{writer.envelope['id']} {outcome}: {usage['prompt_tokens']} + {usage['completion_tokens']} tokens"
        prompts = (job.request.prompt or job.request.prompt_token_ids for job in ticket.jobs)
        logger.info("%s in %.2f s%s", line, seconds, f" {list(prompts)!a}" if self._settings.log_prompts else "")
