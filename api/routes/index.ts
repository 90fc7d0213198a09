import type { Api } from '../declarations.js';
import type { Services } from '../services.js';
import { aboutRoutes } from './about.js';
import { checkRoutes } from './checks.js';
import { consoleRoutes } from './console.js';
import { coppiceSandboxRoutes } from './coppice-sandboxes.js';
import { createRoutes } from './create.js';
import { episodeInspectionRoutes } from './episode-inspection.js';
import { episodeListRoutes } from './episode-list.js';
import { episodeRoutes } from './episodes.js';
import { eventRoutes } from './events.js';
import { fleetRoutes } from './fleet.js';
import { forkRoutes } from './fork.js';
import { lifecycleRoutes } from './lifecycle.js';
import { listRoutes } from './list.js';
import { networkRoutes } from './network.js';
import { observationRoutes } from './observation.js';
import { rolloutInspectionRoutes } from './rollout-inspection.js';
import { rolloutRoutes } from './rollouts.js';
import { secretRoutes } from './secrets.js';
import { sequenceRoutes } from './sequences.js';
import { snapshotRoutes } from './snapshots.js';
import { taskRoutes } from './tasks.js';
import { teamRoutes } from './teams.js';
import { templateBuildRoutes } from './template-builds.js';
import { templateTagRoutes } from './template-tags.js';
import { templateUploadRoutes } from './template-uploads.js';
import { templateRoutes } from './templates.js';
import { treeRoutes } from './trees.js';
import { volumeContentRoutes } from './volume-content.js';
import { volumeRoutes } from './volumes.js';
import { webhookRoutes } from './webhooks.js';

/** Each gets a scope of its own, so a hook or an error handler that it sets is for its routes alone. */
export const routeGroups: readonly ((app: Api, services: Services) => void)[] = [
  aboutRoutes,
  createRoutes,
  listRoutes,
  lifecycleRoutes,
  forkRoutes,
  networkRoutes,
  observationRoutes,
  snapshotRoutes,
  templateRoutes,
  templateBuildRoutes,
  templateUploadRoutes,
  templateTagRoutes,
  treeRoutes,
  coppiceSandboxRoutes,
  fleetRoutes,
  checkRoutes,
  teamRoutes,
  secretRoutes,
  volumeRoutes,
  volumeContentRoutes,
  eventRoutes,
  webhookRoutes,
  taskRoutes,
  episodeRoutes,
  episodeListRoutes,
  episodeInspectionRoutes,
  rolloutRoutes,
  rolloutInspectionRoutes,
  sequenceRoutes,
  consoleRoutes,
];
