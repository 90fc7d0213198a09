import type { Client } from '@temporalio/client';
import { type Config, required } from '../domain/process/config.js';
import { Keys } from '../domain/keys.js';
import type { Catalog } from '../storage/catalog/catalog.js';
import { TemplateBoots } from '../storage/catalog/template-boots.js';
import { Owners } from './access/owners.js';
import { findParent } from './births.js';
import { CreateQueue } from './create-queue.js';
import { HintSender } from './hints.js';
import { HostClient } from './host-client.js';
import { EventLists } from './lists/event-lists.js';
import { RecentRecords } from './lists/recent-records.js';
import { SandboxLists } from './lists/sandbox-lists.js';
import { SandboxRoll } from './lists/sandbox-roll.js';
import { Proxy } from './proxy.js';
import { EpisodeLists } from './rl/episode-lists.js';
import { Episodes } from './rl/episodes.js';
import { Inspections } from './rl/inspections.js';
import { Rollouts } from './rl/rollouts.js';
import { Router } from './router.js';
import { Signers } from './signers.js';
import { BuildWorkflows } from './temporal/build-workflows.js';
import { InspectionWorkflows } from './temporal/inspection-workflows.js';
import { Jobs } from './temporal/jobs.js';
import { SandboxWorkflows } from './temporal/sandbox-workflows.js';
import { bootsOn } from './temporal/boot-workflows.js';
import { WorkflowClient } from './temporal/workflow-client.js';

/** What routes are written against. None of it holds state that another replica would need. */
export function createServices(
  config: Config,
  temporal: Client,
  catalog: Catalog,
  keys = new Keys(required(config, 'secret'), config),
) {
  const { timeScale } = config;
  const client = new WorkflowClient(temporal);
  const hosts = new HostClient(catalog.fleet, keys, timeScale);
  const workflows = new SandboxWorkflows(temporal, timeScale, findParent.bind(undefined, catalog.fleet, hosts));
  const recent = new RecentRecords(workflows);
  const signers = new Signers(new SandboxRoll(client, workflows, recent), keys);
  const hints = new HintSender(hosts, catalog.fleet, workflows, recent);
  const router = new Router(workflows, recent, hosts, catalog.fleet, signers, hints);
  const episodes = new Episodes(client, catalog, timeScale);
  const rollouts = new Rollouts(client, catalog, timeScale);
  return {
    config,
    catalog,
    keys,
    temporal: client,
    workflows,
    owners: new Owners(workflows, episodes, rollouts, catalog),
    recent,
    eventLists: new EventLists(client, timeScale),
    sandboxLists: new SandboxLists(client, workflows, recent, timeScale),
    boots: new TemplateBoots(catalog, bootsOn(client, keys, timeScale)),
    hosts,
    hints,
    proxy: new Proxy(router, hosts, keys, timeScale),
    creates: new CreateQueue(catalog.fleet, config.queueSeconds * 1000, timeScale),
    buildWorkflows: new BuildWorkflows(client, timeScale),
    jobs: new Jobs(client, timeScale),
    episodes,
    rollouts,
    episodeLists: new EpisodeLists(client, rollouts, catalog, timeScale),
    inspections: new Inspections(episodes, new InspectionWorkflows(client, timeScale), catalog, keys),
  } as const;
}

export type Services = ReturnType<typeof createServices>;
