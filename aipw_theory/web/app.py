"""Serve the Shiny app on this machine. page.js lists the parts that it needs in the input `request`."""

import asyncio
import logging
import os
import signal
import socket
import threading
import webbrowser
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path
from types import FrameType
from typing import Any, Unpack

lazy import uvicorn
lazy from htmltools import Tag
lazy from shiny import App, Inputs, Outputs, Session, reactive, render
lazy from starlette.datastructures import Headers
lazy from starlette.middleware.trustedhost import TrustedHostMiddleware
lazy from starlette.requests import Request
lazy from starlette.types import ASGIApp, Receive, Scope, Send
lazy from starlette.websockets import WebSocketClose

from aipw_theory.exceptions import InputError, WayOut, import_extra
from aipw_theory.model.design_file import merge_design_file, read_design
from aipw_theory.model.options import PAPER_EFFECT_OPTIONS, ScalarDesignOptions
from aipw_theory.model.parse_design import resolve_design
from aipw_theory.options import public
from aipw_theory.simulation.executors import open_local_pool
from aipw_theory.utils.validation import check_integer
from aipw_theory.web import form
from aipw_theory.web.fields import EXAMPLE, FIELDS
lazy from aipw_theory.web.components import DOWNLOAD_LABELS, FIGURES, render_error, render_page
lazy from aipw_theory.web.views import export_part, render_part

KEEP_ALIVE_SECONDS = 60  # Below the pool's timeout for an idle process.
_NICENESS = 5  # Of the workers for every part but the answer.
_SIGNAL_INTERVAL_SECONDS = 0.01
_HOST = "127.0.0.1"


class BackgroundWorker:
    """A process that runs one cancellable task at a time, until `stack` ends. A thread would hold the GIL."""

    def __init__(self, stack: ExitStack, part: str, niceness: int = _NICENESS) -> None:
        self._stack, self._niceness, self._lock = stack, niceness, asyncio.Lock()
        self._pool = stack.enter_context(open_local_pool(1))
        self._pool.submit(render_part, part, {}, 0)  # This loads its modules while the browser starts.

    async def run_function[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)` from the process, which is restarted if it was killed."""
        async with self._lock:
            try:
                return await self._run_task(function, *arguments)
            except BrokenExecutor:
                self._pool = self._stack.enter_context(open_local_pool(1))
                return await self._run_task(function, *arguments)

    def keep_alive(self) -> None:
        """Reset the idle timeout, since a new process takes seconds to start."""
        with suppress(BrokenExecutor):
            self._pool.submit(bool, 1)

    async def _run_task[T](self, function: Callable[..., T], *arguments: Any) -> T:
        # The pool replaces an idle process, so each task prepares its own.
        process_id = await asyncio.wrap_future(self._pool.submit(_prepare_process, self._niceness))
        future = self._pool.submit(function, *arguments)
        try:
            return await asyncio.wrap_future(future)
        finally:
            while not future.done():  # The caller was cancelled. On Windows the signal ends the process.
                with suppress(OSError):
                    os.kill(process_id, signal.SIGTERM)
                await asyncio.sleep(_SIGNAL_INTERVAL_SECONDS)


@public
def explore(*, port: int = 8750, no_browser: bool = False, **options: Unpack[ScalarDesignOptions]) -> None:
    """Serve the calculator as a page, until Ctrl-C. It opens on these design options.

    Args:
        port: The port to listen on, for this machine only. 0 takes any free one.
        no_browser: Print the address, and open no browser.
    """
    initial_fields = build_initial_fields(options)
    import_extra("shiny", "page")
    port = check_integer("port", port, 0, 65_535)
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        cause = f"Cannot listen on port {port}: it is in use, or reserved."
        raise InputError(cause, [WayOut("any free port", {"port": 0})]) from error
    with listener, suppress(KeyboardInterrupt), ExitStack() as processes:
        app = restrict_to_hosts(create_app(initial_fields, processes), [_HOST, "localhost"])
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2))
        address = f"http://{_HOST}:{listener.getsockname()[1]}/"
        print(f"The calculator is at {address} until you press Ctrl-C.", flush=True)
        if not no_browser:
            # A terminal browser blocks this call, and would itself wait for the server.
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        server.run([listener])


def build_initial_fields(given: Mapping[str, Any]) -> dict[str, str]:
    """Return the field texts for the `given` options. Only this reads a file."""
    stored = {"design": read_design(given["design"])} if "design" in given else {}
    options = merge_design_file({**given, **stored})
    by_ratio = not options.keys().isdisjoint(("kappa", "p_over_n"))
    example = {name: value for name, value in EXAMPLE.items() if not (by_ratio and name == "p")}
    design = resolve_design(example | options)  # It may have no answer, which the page explains.
    if by_ratio:
        options["p"] = max(round(design.p_over_n * (example | options)["n"]), 1)
    options["no_fit_intercept"] = not design.estimator.propensity.fit_intercept
    if "intercept" in options:
        options["treated_share"] = design.population.treatment.treated_share
    if not options.keys().isdisjoint(PAPER_EFFECT_OPTIONS):
        options["effect_sd"] = design.effect_sd
    if stored and options.keys().isdisjoint({"correlation", "eigenvalues"}):
        options["correlated"] = stored["design"]["correlated"]
    if "sigma0" in options and "treatment_sd" not in options:
        options["sigma1"] = design.population.outcome.sigma1  # An empty field would follow `sigma0`.
    if stored:
        options.setdefault("nonzero", stored["design"].get("nonzero"))
        options |= form.record_pilot(stored["design"], given, options)
    return form.format_fields(options)


def create_app(initial_fields: Mapping[str, str], stack: ExitStack) -> App:
    """Return the app, which shows `initial_fields` unless its URL has some. Its workers end with `stack`."""
    # The figures share a worker, as only one is visible. So no part waits for another.
    workers = {part: BackgroundWorker(stack, part) for part in ("schemes", "advice")}
    workers |= dict.fromkeys(FIGURES, BackgroundWorker(stack, "inflation"))
    workers |= dict.fromkeys(("answer", "grid", "calls"), BackgroundWorker(stack, "answer", niceness=0))

    def render_request(request: Request) -> Tag:
        url_fields = {name: text for name, text in request.query_params.items() if name in FIELDS}
        return render_page(url_fields or initial_fields, request.query_params.get("tab"))

    def start_session(input: Inputs, output: Outputs, session: Session) -> None:
        _register_parts(workers, input, session)
        for part, extension in [("schemes", "csv"), *product(FIGURES, DOWNLOAD_LABELS)]:
            _register_download(part, extension, workers[part], input, output)

        @reactive.effect
        def reset_idle_timeouts() -> None:
            reactive.invalidate_later(KEEP_ALIVE_SECONDS)
            for worker in set(workers.values()):
                worker.keep_alive()

    return App(render_request, start_session, static_assets=Path(__file__).parent / "static")


def restrict_to_hosts(app: ASGIApp, hosts: Sequence[str]) -> ASGIApp:
    """Serve `app` only under the names in `hosts`, and its websocket only to its own origin.

    Another site could otherwise point its own name at the loopback address, or open the websocket, which
    browsers allow across sites.
    """

    async def check_origin(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope) if scope["type"] == "websocket" else None
        # Browsers always send Origin, so a request without one comes from no site.
        is_foreign = headers is not None and headers.get("origin") not in (None, f"http://{headers['host']}")
        await (WebSocketClose() if is_foreign else app)(scope, receive, send)

    return TrustedHostMiddleware(check_origin, allowed_hosts=hosts)


def _register_parts(workers: Mapping[str, BackgroundWorker], input: Inputs, session: Session) -> None:
    """Send each part that the latest request lists, and cancel the tasks of all others."""
    tasks: dict[tuple[str, str], asyncio.Task[None]] = {}  # By part and by the query string of the fields.

    async def send_part(part: str, query: str, values: Mapping[str, Any], width: float) -> None:
        try:
            html = await workers[part].run_function(render_part, part, values, width)
        except Exception:
            logging.getLogger(__name__).exception("Rendering the part %r failed for %s", part, query)
            html = str(render_error("Internal error. The terminal that runs explore has the traceback."))
        await session.send_custom_message("part", {"id": part, "query": query, "html": html})

    def cancel_tasks(kept: Collection[tuple[str, str]] = ()) -> None:
        for key in tasks.keys() - kept:
            tasks.pop(key).cancel()

    @reactive.effect
    async def handle_request() -> None:
        request = input.request()
        query, values = request["query"], form.parse_fields(request["texts"])
        cancel_tasks([(part, query) for part in request["widths"]])
        for part, width in request["widths"].items():
            if (part, query) not in tasks:
                tasks[part, query] = asyncio.create_task(send_part(part, query, values, float(width)))
        state = form.build_form_state(form.resolve_fields(values))
        await session.send_custom_message("state", state | {"query": query})

    session.on_ended(cancel_tasks)


def _prepare_process(niceness: int) -> int:
    """Set this worker's priority and its handler for cancellation, and return its process id."""
    if hasattr(os, "nice"):  # Windows has none.
        os.nice(max(niceness - os.nice(0), 0))
    signal.signal(signal.SIGTERM, _interrupt_task)
    return os.getpid()


def _interrupt_task(signal_number: int, frame: FrameType | None) -> None:
    """Raise only in this package's code or its wait for threads, so that no library is left inconsistent."""
    module = frame.f_globals.get("__name__", "") if frame else ""
    if module.startswith("aipw_theory.") or (frame and frame.f_code is threading.Condition.wait.__code__):
        raise CancelledError


def _register_download(
    part: str, extension: str, worker: BackgroundWorker, input: Inputs, output: Outputs
) -> None:
    @output(id=f"{part}_{extension}")
    @render.download_link(filename=f"{part}.{extension}", label=DOWNLOAD_LABELS[extension])
    async def export_file() -> AsyncIterator[bytes]:
        options = form.parse_fields(input.request()["texts"])
        yield await worker.run_function(export_part, part, extension, options)
