import type { Client } from '@temporalio/client';
import { type Config, required } from '../domain/process/config.js';
import { Keys } from '../domain/keys.js';
import type { Catalog } from '../storage/catalog/catalog.js';
import { CreateQueue } from './create-queue.js';
import { HostClient } from './host-client.js';
import { Proxy } from './proxy.js';
import { Router } from './router.js';
import { SandboxIndex } from './sandbox-index.js';
import { SandboxWorkflows } from './temporal/sandbox-workflows.js';

/** What routes are written against. None of it holds state that another replica would need. */
export function createServices(config: Config, temporal: Client, catalog: Catalog) {
  const keys = new Keys(required(config, 'secret'));
  const workflows = new SandboxWorkflows(temporal, config.timeScale);
  const index = new SandboxIndex(workflows);
  const hosts = new HostClient(catalog.fleet, keys, config.timeScale);
  const proxy = new Proxy(new Router(workflows, index, hosts, catalog.fleet, keys), hosts, keys, config.timeScale);
  const creates = new CreateQueue(catalog.fleet, config.queueSeconds * 1000, config.timeScale);
  return { config, temporal, catalog, keys, workflows, index, hosts, proxy, creates } as const;
}

export type Services = ReturnType<typeof createServices>;
