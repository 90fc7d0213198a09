import { setTimeout as sleep } from 'node:timers/promises';
import type { Client } from '@temporalio/client';
import { backoffMs } from '../domain/async.js';
import { type Config, required } from '../domain/process/config.js';
import { problemOf } from '../domain/errors.js';
import { stateOfHost } from '../domain/fleet/states.js';
import { sha256 } from '../domain/keys.js';
import type { Logger } from '../domain/process/log.js';
import { canRestore, type Platform, samePlatform } from '../domain/fleet/machine.js';
import { retries } from '../domain/process/metrics.js';
import { baseTemplateName, defaultTag } from '../domain/templates/template.js';
import { controlQueue } from '../domain/temporal/names.js';
import { baseDiskMb, guestFiles } from '../infra/setup/guest-files.js';
import type { Catalog } from '../storage/catalog/catalog.js';
import { buildOfTag, targetOfName } from '../storage/catalog/templates.js';
import { readRoot } from '../storage/remote/manifest.js';
import type { buildBaseTemplate } from '../workflows/index.js';

/** Builds `base` if it is missing or out of date. One that the user made, or that a host would lose, is left alone. */
export async function ensureBaseTemplate(
  config: Config,
  platform: Platform,
  catalog: Catalog,
  client: Client,
): Promise<void> {
  // More than one emulated processor would only share a thread.
  const cpuCount = config.baseCpus ?? (platform.cpu === 'emulated' ? 1 : 2);
  const size = { cpuCount, memoryMb: config.baseMemoryMb, diskMb: baseDiskMb };
  const fingerprint = sha256(JSON.stringify([guestFiles(config).version, config.kernel, size, platform])).slice(0, 16);

  const template = await catalog.templates.find(baseTemplateName, undefined);
  const build = template && buildOfTag(template, defaultTag);
  if (build && build.fingerprint === undefined) return;
  if (build?.fingerprint === fingerprint && (await readRoot(catalog.store, build.snapshot.snapshotId))) return;
  const built = build?.machine.platform;
  // One that does not say what it was taken on is replaced, even though some host may then be unable to run it.
  if (built && (built.hostKernel !== undefined || !samePlatform(built, platform))) {
    const live = (await catalog.fleet.read()).filter((host) => stateOfHost(host, Date.now()) === 'ready');
    if (live.some((host) => canRestore(host.platform, built) && !canRestore(host.platform, platform))) return;
  }
  const { timeScale } = config;
  await client.workflow.execute<typeof buildBaseTemplate>('buildBaseTemplate', {
    workflowId: `base-template-${fingerprint}`,
    taskQueue: controlQueue,
    workflowIdConflictPolicy: 'USE_EXISTING',
    args: [
      { hostId: required(config, 'hostId'), target: targetOfName(baseTemplateName), fingerprint, size, timeScale },
    ],
  });
}

export type BaseState = { readonly isReady: true } | { readonly isReady: false; readonly failure?: string };

/** Keeps trying in the background, and returns a way to ask how it stands. */
export function keepTrying(ensure: () => Promise<void>, log: Logger): () => BaseState {
  let state: BaseState = { isReady: false };
  void (async () => {
    for (let attempt = 0; !state.isReady; attempt++) {
      try {
        await ensure();
        state = { isReady: true };
      } catch (error) {
        const { type, message } = problemOf(error);
        log.warn({ cause: message }, 'cannot build the base template');
        retries.inc({ work: 'baseTemplate', cause: type });
        if (type === 'VmFailed' || type === 'NoDiskSpace') state = { isReady: false, failure: message };
        await sleep(backoffMs(attempt, 500, 60_000));
      }
    }
  })();
  return () => state;
}
