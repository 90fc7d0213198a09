import { createServer, type IncomingMessage, type RequestListener, type Server, type ServerResponse } from 'node:http';
import { fastify, type FastifyBaseLogger, type FastifyInstance, type FastifyReply } from 'fastify';
import { required } from '../domain/process/config.js';
import { CoppiceError, errorTable, messageOf, type Problem, problemOf, unsupported } from '../domain/errors.js';
import { responseForUpgrade, sendJson, serverOptions } from '../domain/http/http.js';
import { sameSecret } from '../domain/keys.js';
import { limits } from '../domain/limits.js';
import { apiSeconds } from '../domain/process/metrics.js';
import { readBodiesAsJson } from './json-body.js';
import { destinationOf } from './proxy.js';
import { consoleRoutes } from './routes/console.js';
import { coppiceSandboxRoutes } from './routes/coppice-sandboxes.js';
import { createRoutes } from './routes/create.js';
import { fleetRoutes } from './routes/fleet.js';
import { lifecycleRoutes } from './routes/lifecycle.js';
import { listRoutes } from './routes/list.js';
import { networkRoutes } from './routes/network.js';
import { observationRoutes } from './routes/observation.js';
import { rlRoutes } from './routes/rl.js';
import { snapshotRoutes } from './routes/snapshots.js';
import { templateRoutes } from './routes/templates.js';
import { treeRoutes } from './routes/trees.js';
import type { Services } from './services.js';
import { errorView } from './views.js';

const retryAfterSeconds = 2;
const missingFeatures = { '/volumes': 'volumes', '/volumecontent': 'volumes', '/secrets': 'secrets' };

declare module 'fastify' {
  interface FastifyContextConfig {
    /** The route needs no API key. */
    isPublic?: boolean;
  }
}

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
  return createServer(serverOptions, serve).on('upgrade', (request: IncomingMessage, _socket, head: Buffer) => {
    serve(request, responseForUpgrade(request, head), true);
  });
}

function sendProblem(reply: FastifyReply, problem: Problem): FastifyReply {
  const { status, retryable } = errorTable[problem.type];
  if (retryable) reply.header('retry-after', retryAfterSeconds);
  else if (status >= 500) reply.header('should-retry', 'false');
  return reply.code(status).send(errorView(problem));
}

export function createApp(services: Services, log: FastifyBaseLogger): FastifyInstance {
  const apiKeys = required(services.config, 'apiKey').split(',');
  const app = fastify({
    serverFactory: (control) => serverFor(services, control),
    bodyLimit: limits.controlBodyBytes,
    routerOptions: { maxParamLength: 1024 },
    frameworkErrors: (error, _request, reply) =>
      void sendProblem(reply, { type: 'BadRequest', message: error.message }),
  });

  readBodiesAsJson(app);

  app.addHook('onRequest', (request, _reply, done) => {
    const given = request.headers['x-api-key'];
    const isKnown = typeof given === 'string' && apiKeys.filter((key) => sameSecret(key, given)).length > 0;
    if (isKnown || request.routeOptions.config.isPublic) return done();
    const fault = given === undefined ? 'The X-API-Key header is missing' : 'Invalid API key';
    done(new CoppiceError('Unauthorized', `${fault}; \`coppice env\` prints the key`));
  });

  app.addHook('onResponse', ({ method, routeOptions: { url } }, { statusCode, elapsedTime }, done) => {
    apiSeconds.observe(
      { operation: url === undefined ? 'unknown' : `${method} ${url}`, status: statusCode },
      elapsedTime / 1000,
    );
    done();
  });

  app.setErrorHandler((error, request, reply) => {
    const status = (error as { statusCode?: number }).statusCode ?? 500;
    if (status < 500) return reply.code(status).send({ code: status, message: messageOf(error) });
    const problem = problemOf(error);
    if (errorTable[problem.type].status >= 500) {
      const route = request.routeOptions.url;
      const params = request.params as { id?: string };
      log.warn(
        { err: error, route, params, sandboxId: route?.includes('/sandboxes/') ? params.id : undefined },
        'a call failed',
      );
    }
    return sendProblem(reply, problem);
  });
  app.setNotFoundHandler(({ method, url }, reply) =>
    sendProblem(reply, { type: 'NotFound', message: `Coppice has no route ${method} ${url.split('?')[0] ?? ''}` }),
  );

  app.get('/health', { config: { isPublic: true } }, (_request, reply) => reply.code(204).send());
  for (const routes of [
    createRoutes,
    lifecycleRoutes,
    listRoutes,
    snapshotRoutes,
    templateRoutes,
    coppiceSandboxRoutes,
    fleetRoutes,
    networkRoutes,
    observationRoutes,
    rlRoutes,
    treeRoutes,
    consoleRoutes,
  ]) {
    routes(app, services);
  }
  for (const [path, feature] of Object.entries(missingFeatures)) {
    for (const url of [path, `${path}/*`]) app.all(url, () => Promise.reject(unsupported(feature)));
  }
  return app;
}
