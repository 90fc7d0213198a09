import { createServer, type IncomingMessage, type RequestListener, type Server, type ServerResponse } from 'node:http';
import { fastify, type FastifyBaseLogger, type FastifyInstance, type FastifyReply } from 'fastify';
import { CoppiceError, errorTable, messageOf, type Problem, problemOf } from '../domain/errors.js';
import { sendJson, serverOptions, upgradesFor } from '../domain/http/http.js';
import { limits } from '../domain/limits.js';
import { apiSeconds } from '../domain/process/metrics.js';
import { requireApiKey } from './access/api-keys.js';
import { guardRoutes } from './access/guards.js';
import { readBodiesAsJson } from './bodies.js';
import type { Api } from './declarations.js';
import { documentRoutes } from './openapi.js';
import { destinationOf } from './proxy.js';
import { routeGroups } from './routes/index.js';
import type { Services } from './services.js';
import { traceCalls } from './traces.js';
import { validateRequests } from './validation.js';
import { errorView } from './views.js';

const retryAfterSeconds = 2;

/** One port serves both planes. Traffic for a sandbox is passed on untouched, before Fastify would parse it. */
function serverFor({ proxy }: Services, control: RequestListener): Server {
  const serve = (request: IncomingMessage, response: ServerResponse, isUpgrade = false): void => {
    const destination = destinationOf(request);
    if (!destination) return control(request, response);
    proxy.serve(destination, { request, response, isUpgrade }).catch((error: unknown) => {
      const view = errorView(problemOf(error));
      sendJson(response, view.code, view);
    });
  };
  return createServer(serverOptions, serve).on('upgrade', upgradesFor(serve));
}

function sendProblem(reply: FastifyReply, problem: Problem): FastifyReply {
  const { status, retryable } = errorTable[problem.type];
  if (retryable) reply.header('retry-after', retryAfterSeconds);
  else if (status >= 500) reply.header('should-retry', 'false');
  return reply.code(status).send(errorView(problem));
}

function timeCalls(app: FastifyInstance): void {
  app.addHook('onResponse', ({ method, routeOptions: { url } }, { statusCode, elapsedTime }, done) => {
    const operation = url === undefined ? 'unknown' : `${method} ${url}`;
    apiSeconds.observe({ operation, status: statusCode }, elapsedTime / 1000);
    done();
  });
}

function answerErrors(app: FastifyInstance, log: FastifyBaseLogger): void {
  app.setErrorHandler((error, request, reply) => {
    // Fastify's own refusals, such as that of a body that is too large.
    const status = (error as { statusCode?: number }).statusCode ?? 500;
    if (status < 500 && !(error instanceof CoppiceError)) {
      return reply.code(status).send({ code: status, message: messageOf(error) });
    }
    const problem = problemOf(error);
    if (errorTable[problem.type].status >= 500) {
      const route = request.routeOptions.url;
      const params = request.params as { id?: string };
      const sandboxId = route?.includes('/sandboxes/') ? params.id : undefined;
      log.warn({ err: error, route, params, sandboxId }, 'a call failed');
    }
    return sendProblem(reply, problem);
  });
  app.setNotFoundHandler(({ method, url }, reply) =>
    sendProblem(reply, { type: 'NotFound', message: `Coppice has no route ${method} ${url.split('?')[0] ?? ''}` }),
  );
}

export function createApp(services: Services, log: FastifyBaseLogger): FastifyInstance {
  const app = fastify({
    serverFactory: (control) => serverFor(services, control),
    bodyLimit: limits.controlBodyBytes,
    routerOptions: { maxParamLength: 1024 },
    frameworkErrors: (error, _request, reply) =>
      void sendProblem(reply, { type: 'BadRequest', message: error.message }),
  });
  requireApiKey(app, services);
  guardRoutes(app, services.owners);
  readBodiesAsJson(app);
  validateRequests(app);
  answerErrors(app, log);
  timeCalls(app);
  if (services.config.tracesUrl !== undefined) traceCalls(app);
  documentRoutes(app);
  for (const addRoutes of routeGroups) {
    void app.register((scope: Api, _options, registered) => {
      addRoutes(scope, services);
      registered();
    });
  }
  return app;
}
