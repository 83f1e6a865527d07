"""Serve a model over HTTP: LibreTranslate's /translate and /languages, and a page at /."""

import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

from mtgraph import memory
from mtgraph.cli import flags as model_flags
from mtgraph.errors import UserError, require

log = logging.getLogger(__name__)

KEY = "MTGRAPH_API_KEY"  # Not a flag, since other users can read those.
EXAMPLES = [
    "mtgraph serve runs/news",
    f"{KEY}=secret mtgraph serve runs/news --host 0.0.0.0 --port 8080",
]


def main(arguments: list[str]) -> None:
    parser = model_flags.model_parser("serve", __doc__, EXAMPLES)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help=f"any other than this default needs a key in ${KEY}")
    add("--port", type=int, default=5000, metavar="N", help="0 takes a free one (default: 5000)")
    flags = parser.parse_args(arguments)
    if flags.annotations:
        raise UserError("--annotations goes with a source file. A server needs --parser.")
    web, key = require("aiohttp.web", "serve"), os.environ.get(KEY, "")
    memory.share_heap()
    with _listening(flags.host, flags.port, bool(key)) as listener, ThreadPoolExecutor(1) as thread:
        # Each thread that computes gets a team of OpenMP's. With two teams there are more threads
        # than cores, so they sleep between kernels, and all of a step is slower.
        translator = thread.submit(model_flags.load, flags, is_directed=False).result()
        if translator.annotator:
            translator.annotator.check()
        from mtgraph.serving.app import application

        host, port, *_ = listener.getsockname()
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        web.run_app(
            application(translator, thread, key, not flags.no_context),
            sock=listener,
            print=lambda _: log.info(f"Serving on {address}. Ctrl-C ends."),
            access_log=None,  # A query may hold the key and the text.
            handler_cancellation=True,  # A client that leaves frees its place.
            shutdown_timeout=None,  # TERM finishes what was accepted.
        )


def _listening(host: str, port: int, has_key: bool) -> socket.socket:
    if not 0 <= port < 2**16:
        raise UserError(f"There is no port {port}. Use 0 to 65535.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (has_key or ip_address(address[0]).is_loopback):
            raise UserError(f"Others can reach {host}, so it needs a key. Set {KEY} to a secret.")
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error}. Change --host or --port."
        ) from None
