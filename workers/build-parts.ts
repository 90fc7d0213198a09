import { readFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { createBuildHostActivities } from '../activities/build.js';
import type { Config } from '../domain/process/config.js';
import type { ImageMap } from '../domain/templates/image-name.js';
import { type Keys, sha256 } from '../domain/keys.js';
import type { PullProxy } from '../host/images/pull-proxy.js';
import type { Admission } from '../host/sandboxes/admission.js';
import type { RecentLayers } from '../host/sandboxes/recent-layers.js';
import type { BootParts } from '../host/templates/base-template.js';
import { Builder } from '../host/templates/builder.js';
import type { Uploader } from '../host/snapshots/uploader.js';
import type { Sandboxes } from '../host/sandboxes/sandboxes.js';
import type { Captures } from '../host/snapshots/captures.js';
import { buildKitImage } from '../infra/setup/buildkit-image.js';
import { guestFiles } from '../infra/setup/guest-files.js';
import type { Catalog } from '../storage/catalog/catalog.js';
import type { Fetcher } from '../storage/remote/fetcher.js';

export interface BuildHostParts extends BootParts {
  readonly config: Config;
  readonly catalog: Catalog;
  readonly fetcher: Fetcher;
  readonly uploader: Uploader;
  readonly admission: Admission;
  readonly sandboxes: Sandboxes;
  readonly captures: Captures;
  readonly keys: Keys;
  readonly recentLayers: RecentLayers;
  readonly imageMap: ImageMap;
  readonly pullProxy: PullProxy;
}

export function buildHostActivities(parts: BuildHostParts, load: { builds: number }) {
  const { config } = parts;
  const guestVersion = `${guestFiles(config).version} ${config.kernel ? sha256(readFileSync(config.kernel)) : ''}`;
  const buildSize = {
    // More than one emulated processor would only share a thread.
    cpuCount:
      config.buildCpus ?? (parts.vms.driver.platform.cpu === 'emulated' ? 1 : Math.min(4, availableParallelism())),
    memoryMb: Math.min(config.buildMemoryMb, 2 * Math.floor(parts.admission.report().capacityMb / 4)),
  };
  const dockerImage = buildKitImage(config);
  return createBuildHostActivities(
    new Builder({ ...parts, guestVersion, buildSize, dockerImage }),
    load,
    parts.recentLayers,
  );
}
