import { join } from 'node:path';
import { sha256 } from '../domain/keys.js';

/** Where one host keeps things. What is under `run` describes live VMs, and means nothing after a reboot. */
export function hostPaths(dataDir: string, hostId: string) {
  const home = join(dataDir, 'hosts', hostId);
  // Not under the data folder, because the path of a socket may have only 107 bytes.
  const run = join('/run/coppice', sha256(home).slice(0, 12));
  return {
    home,
    layers: join(home, 'layers'),
    snapshots: join(home, 'snapshots'),
    pins: join(home, 'pins'),
    scratch: join(home, 'scratch'),
    images: join(home, 'images'),
    volumes: join(home, 'volumes'),
    run,
    mount: join(run, 'mount'),
    socket: join(run, 'storage.sock'),
    vms: join(run, 'vms'),
    journal: join(run, 'journal'),
    fences: join(run, 'fences'),
    generation: join(run, 'generation'),
    services: join(run, 'services'),
  } as const;
}

export type HostPaths = ReturnType<typeof hostPaths>;
