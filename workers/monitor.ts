import { once } from 'node:events';
import { createServer, type ServerResponse } from 'node:http';
import { collectDefaultMetrics, Gauge, register } from 'prom-client';
import { messageOf } from '../domain/errors.js';
import { sendJson } from '../domain/http/http.js';
import { readiness } from '../domain/process/readiness.js';

const maxConnections = 64;

async function answer(path: string | undefined, response: ServerResponse): Promise<void> {
  if (path === '/metrics') {
    const text = await register.metrics();
    response.writeHead(200, { 'content-type': register.contentType }).end(text);
  } else if (path === '/readyz') {
    const state = await readiness();
    sendJson(response, state.ready ? 200 : 503, state);
  } else if (path === '/livez') sendJson(response, 200, { alive: true });
  else sendJson(response, 404, { code: 404, message: 'This port serves /metrics, /livez and /readyz' });
}

/** A port of its own, with no key, so that probes and Prometheus need no secret and the API's callers see none of it. */
export async function serveMonitor(role: string, host: string, port: number): Promise<void> {
  register.setDefaultLabels({ role });
  collectDefaultMetrics();
  new Gauge({
    name: 'coppice_ready',
    help: 'The checks of /readyz',
    labelNames: ['check'],
    async collect() {
      for (const [check, answer] of Object.entries((await readiness()).checks)) {
        this.set({ check }, Number(answer === 'ok'));
      }
    },
  });
  const server = createServer({ requestTimeout: 10_000 }, (request, response) => {
    answer(request.url?.split('?')[0], response).catch((error: unknown) => {
      sendJson(response, 500, { code: 500, message: messageOf(error) });
    });
  });
  server.maxConnections = maxConnections;
  await once(server.listen({ host, port }), 'listening');
}
