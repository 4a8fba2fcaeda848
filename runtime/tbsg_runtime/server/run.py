"""Listen, serve, and on SIGINT or SIGTERM finish what was accepted."""

import signal
import socket

import uvicorn

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.library.library import Library
from tbsg_runtime.server.settings import Settings

GRACE_S = 30  # A paused player holds its connection for ever.


def listen(settings: Settings) -> socket.socket:
    """Comes before the model is loaded, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise TbsgError(
            f"Cannot listen on {settings.host} port {settings.port}: {reason}. Try another --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(served: Library | Retriever, listener: socket.socket, settings: Settings) -> None:
    """Prints the address once the model is warm. Closes `served` at the end."""
    with served:
        if isinstance(served, Library):
            from tbsg_runtime.server.library_app import library_app

            served.retriever.warm()
            served.search("a person")
            app = library_app(served, settings)
        else:
            from tbsg_runtime.server.bundle_app import bundle_app

            if settings.watch:
                raise TbsgError("A bundle keeps nothing, so it has no use for --watch. Serve a library.")
            served.warm()
            app = bundle_app(served, settings)
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=GRACE_S,
        )
        server = uvicorn.Server(config)
        for stop in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it has finished.
            signal.signal(stop, server.handle_exit)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        print(f"http://{host}:{listener.getsockname()[1]}", flush=True)
        log.info("Serving. The API is described at /docs. Press Ctrl+C to stop.")
        server.run([listener])
