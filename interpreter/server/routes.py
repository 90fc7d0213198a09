"""The HTTP routes, and the checks of what they are sent."""

import base64
import json
from collections.abc import AsyncIterator
from typing import Annotated, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, StringConstraints, TypeAdapter, ValidationError

from . import limits
from .context import Context, Variables
from .contexts import Contexts
from .errors import Refusal
from .languages import language_named
from .stream import Stream

# The sandbox's variables, as JSON in base64. host/server/port-proxy.ts sets it.
VARIABLES_HEADER = "x-coppice-environment"

Name = Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")]
Value = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
Body = TypeVar("Body", bound=BaseModel)

_VARIABLES = TypeAdapter(dict[Name, Value])


class NewRun(BaseModel):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[Name, Value] | None = None


class NewContext(BaseModel):
    language: str | None = None
    cwd: str | None = None


async def _body_of(request: web.Request, shape: type[Body]) -> Body:
    try:
        return shape.model_validate_json(await request.read() or b"{}")
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(400, f"{'.'.join(map(str, first['loc'])) or 'The body':.200}: {first['msg']}") from error


def _view(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language.name, "cwd": context.cwd}


@web.middleware
async def _refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return web.Response(status=refusal.status, text=str(refusal))


class _Routes:
    def __init__(self, contexts: Contexts) -> None:
        self._contexts = contexts
        self._variables: Variables = {}

    def _variables_of_sandbox(self, request: web.Request) -> Variables:
        """A request from inside the guest has no header, and gets the last that were heard."""
        if header := request.headers.get(VARIABLES_HEADER):
            try:
                self._variables = _VARIABLES.validate_json(base64.b64decode(header))
            except ValueError as error:
                raise Refusal(400, f"{VARIABLES_HEADER} does not hold variables, as JSON in base64") from error
        return self._variables

    async def health(self, _: web.Request) -> web.Response:
        return web.Response(text="OK")

    async def execute(self, request: web.Request) -> web.StreamResponse:
        run = await _body_of(request, NewRun)
        own = run.env_vars or {}
        if run.context_id and run.language:
            raise Refusal(400, "Give either context_id or language, not both")
        if len(json.dumps(own, ensure_ascii=False).encode()) > limits.RUN_VARIABLES_BYTES:
            raise Refusal(400, f"env_vars: may have at most {limits.RUN_VARIABLES_BYTES} bytes")
        of_sandbox = self._variables_of_sandbox(request)
        if run.context_id:
            context = self._contexts.find(run.context_id)
        else:
            context = self._contexts.default_for(language_named(run.language))
        stream = Stream(request)
        with context.place_in_queue():
            async with stream.opened():
                await context.run(run.code, of_sandbox, own, stream)
        return stream.response

    async def list(self, _: web.Request) -> web.Response:
        return web.json_response([_view(context) for context in self._contexts])

    async def create(self, request: web.Request) -> web.Response:
        asked = await _body_of(request, NewContext)
        return web.json_response(_view(await self._contexts.create(language_named(asked.language), asked.cwd)))

    async def restart(self, request: web.Request) -> web.Response:
        await self._contexts.find(request.match_info["id"]).restart()
        return web.Response(status=204)

    async def remove(self, request: web.Request) -> web.Response:
        await self._contexts.remove(request.match_info["id"])
        return web.Response(status=204)


def application(contexts: Contexts) -> web.Application:
    async def lifetime(_: web.Application) -> AsyncIterator[None]:
        # The port opens only after this, so the template is not taken before its kernels are ready.
        await contexts.start()
        yield
        await contexts.close()

    routes = _Routes(contexts)
    app = web.Application(middlewares=[_refusals], client_max_size=limits.BODY_BYTES)
    app.cleanup_ctx.append(lifetime)
    app.add_routes(
        [
            web.get("/health", routes.health),
            web.post("/execute", routes.execute),
            web.get("/contexts", routes.list),
            web.post("/contexts", routes.create),
            web.post("/contexts/{id}/restart", routes.restart),
            web.delete("/contexts/{id}", routes.remove),
        ]
    )
    return app
