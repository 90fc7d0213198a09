/** Every process of the cluster loads this through NODE_OPTIONS. Only a host worker is changed. */
import { isMainThread } from 'node:worker_threads';

if (isMainThread && process.argv[2] === 'host') {
  (await import('tsx/esm/api')).register();
  await import('./stand-in-vmm.ts');
}
