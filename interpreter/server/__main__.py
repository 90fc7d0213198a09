import argparse
import logging

from aiohttp import web

from . import limits
from .contexts import Contexts
from .routes import application

parser = argparse.ArgumentParser(prog="server")
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--home", required=True, help="where contexts start")
arguments = parser.parse_args()

logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
web.run_app(
    application(Contexts(arguments.home)),
    # The host's proxy comes by loopback, and checks the token. Nothing else may reach a server that runs code as root.
    host="127.0.0.1",
    port=arguments.port,
    access_log=None,
    max_field_size=limits.HEADER_BYTES,
    shutdown_timeout=1,
)
