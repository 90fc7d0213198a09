import { spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, readdirSync, rmSync } from 'node:fs';
import { createServer, type Socket } from 'node:net';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { ignore } from '../../domain/async.js';
import { CoppiceError, problemOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import type { Logger } from '../../domain/process/log.js';
import { addon } from '../../native/addon.js';
import { lockForLife } from '../files.js';
import type { HostPaths } from '../host-paths.js';
import { decodeSnapshot } from '../snapshot-file.js';
import { signalVm } from '../vm-process.js';
import { Attachments } from './attachments.js';
import { Capturer } from './capturer.js';
import { DiskGuard } from './disk-guard.js';
import { MessageReader } from './framing.js';
import { Layers } from './layers.js';
import { LeaseGuard } from './lease-guard.js';
import { Pins } from './pins.js';
import { type Bytes, type Call, type DaemonCalls, daemonProtocol, type Message, type Miss } from './protocol.js';
import { type Entry, Snapshots } from './snapshots.js';
import { StoredWorkingSets } from './working-sets.js';

interface Parts {
  readonly instance: string;
  readonly layers: Layers;
  readonly snapshots: Snapshots;
  readonly pins: Pins;
  readonly attachments: Attachments;
  readonly capturer: Capturer;
  readonly lease: LeaseGuard;
  readonly disks: DiskGuard;
  readonly workingSets: StoredWorkingSets;
}

const bufferOf = (bytes: Bytes): Buffer => (typeof bytes === 'string' ? Buffer.from(bytes, 'base64') : bytes);

/** Kills every VMM of the host and drops the mount: neither is of use without the daemon that served it. */
export function clearRemains(paths: HostPaths): void {
  mkdirSync(paths.vms, { recursive: true, mode: 0o700 });
  for (const vmId of readdirSync(paths.vms)) signalVm(join(paths.vms, vmId), 'SIGKILL');
  // In another process, since this one must never touch its own mount. It fails if nothing is mounted.
  spawnSync('umount', ['--lazy', '--no-canonicalize', paths.mount], { stdio: 'ignore' });
  rmSync(paths.socket, { force: true });
}

function callsFor(socket: Socket, parts: Parts, send: (message: Message) => void): DaemonCalls {
  const { instance, layers, snapshots, pins, attachments, capturer, lease, disks, workingSets } = parts;
  const borrowed: Entry[] = [];
  const keep = (entry: Entry): void => {
    if (socket.destroyed) snapshots.release(entry);
    else borrowed.push(entry);
  };
  const sendMiss = (miss: Miss): void => {
    send({ miss });
  };
  socket.on('close', () => {
    layers.off('miss', sendMiss);
    for (const entry of borrowed.splice(0)) snapshots.release(entry);
  });
  return {
    status: () => ({
      protocol: daemonProtocol,
      takesBytes: true,
      instance,
      vmIds: attachments.vmIds(),
      holderIds: capturer.holderIds(),
      pins: pins.all(),
      cache: {
        usedMb: Math.round(layers.cachedBytes / 2 ** 20),
        snapshotIds: snapshots.all().flatMap((entry) => (entry.reusable ? [entry.snapshotId] : [])),
      },
      snapshotsNotDurable: attachments.awaitingUpload().length,
    }),
    usage: () => ({
      reads: addon().countReads(),
      bytesNotDurable: layers.bytesOnlyHere(snapshots.inUse().layerIds),
      vmsWaitingForDisk: disks.waitingCount,
      diskFaults: disks.faultCount,
      saveFailures: snapshots.saveFailures + pins.saveFailures,
      unreadableFiles: layers.unreadableFiles + snapshots.unreadableFiles + pins.unreadableFiles,
    }),
    unsaved: () => Object.fromEntries(attachments.awaitingUpload().map(({ snapshotId, level }) => [snapshotId, level])),
    renewLease: lease.renew.bind(lease),
    attach(vmId, snapshotId) {
      if (!lease.isValid) throw new CoppiceError('HostFull', "The host's lease has lapsed");
      return attachments.attach(vmId, snapshotId);
    },
    attachImage: attachments.attachImage.bind(attachments),
    detach: attachments.detach.bind(attachments),
    isOverQuota: disks.isWaiting.bind(disks),
    diskFault: disks.faultOf.bind(disks),
    expectFreeze: disks.expectFreeze.bind(disks),
    flushDisk: disks.flush.bind(disks),
    awaitHolderRoom: capturer.awaitHolderRoom.bind(capturer),
    capture: capturer.capture.bind(capturer),
    copyChanges: capturer.copyChanges.bind(capturer),
    captureCopy: capturer.captureCopy.bind(capturer),
    awaitCapture: capturer.awaitCapture.bind(capturer),
    describe(snapshotId) {
      const entry = snapshots.find(snapshotId);
      if (!entry) return undefined;
      const { level, takenAt, knownTables, saveFailure } = entry;
      return { level, takenAt, knownTables, saveFailure };
    },
    async awaitLocal(snapshotId) {
      await snapshots.get(snapshotId).local.promise;
      await pins.awaitStored(snapshotId);
    },
    async awaitUsable(snapshotId) {
      const entry = snapshots.get(snapshotId);
      if (entry.level === 'durable') await entry.local.promise;
    },
    pin: pins.set.bind(pins),
    unpin: pins.delete.bind(pins),
    findPin: pins.find.bind(pins),
    nextStoredPin: pins.nextStored.bind(pins),
    borrow(snapshotId) {
      const entry = snapshots.find(snapshotId);
      if (entry) keep(snapshots.use(entry));
      return entry !== undefined;
    },
    release(snapshotId) {
      const index = borrowed.findIndex((entry) => entry.snapshotId === snapshotId);
      for (const entry of index < 0 ? [] : borrowed.splice(index, 1)) snapshots.release(entry);
    },
    async adopt(snapshotFile, knownTables) {
      keep(await snapshots.adopt(decodeSnapshot(bufferOf(snapshotFile)), knownTables));
    },
    setOrigin: (layerId, origin) => layers.setOrigin(layerId, bufferOf(origin)),
    markDurable: (snapshotId, knownTables) => snapshots.markDurable(snapshots.get(snapshotId), knownTables),
    reliance: snapshots.inUse.bind(snapshots),
    observe: workingSets.observe.bind(workingSets),
    recordWorkingSet: workingSets.record.bind(workingSets),
    takeReadAhead: workingSets.takeReadAhead.bind(workingSets),
    cachedChunks: (packIds) => Object.fromEntries(packIds.map((packId) => [packId, layers.cachedBlocks(packId)])),
    fillChunks: layers.fillChunks.bind(layers),
    watchMisses() {
      layers.on('miss', sendMiss).waitingMisses().forEach(sendMiss);
    },
    isWanted: layers.isWanted.bind(layers),
    fill: (miss, pieces) =>
      layers.fill(
        miss,
        pieces.map(({ page, data }) => ({ page, data: bufferOf(data) })),
      ),
    fail: layers.fail.bind(layers),
  };
}

function serve(socket: Socket, parts: Parts): void {
  const send = (message: Message): void => void socket.write(`${JSON.stringify(message)}\n`);
  const calls = callsFor(socket, parts, send);
  const answer = async ({ id, method, args }: Call): Promise<void> => {
    try {
      send({ id, result: await (calls[method] as (...values: readonly unknown[]) => unknown)(...args) });
    } catch (error) {
      send({ id, problem: problemOf(error) });
    }
  };
  const reader = new MessageReader();
  socket.on('error', ignore).on('data', (data) => {
    try {
      for (const call of reader.read(data)) answer(call as Call).catch(() => socket.destroy());
    } catch {
      socket.destroy();
    }
  });
}

export async function runStorageDaemon(
  paths: HostPaths,
  cacheBytes: number,
  log: Logger,
  diskWaitMs = 120_000,
): Promise<void> {
  for (const folder of [paths.layers, paths.snapshots, paths.pins, paths.run]) {
    mkdirSync(folder, { recursive: true, mode: 0o700 });
  }
  if (!lockForLife(join(paths.home, 'storage.lock'))) throw new Error(`Another storage daemon serves ${paths.home}`);
  clearRemains(paths);
  mkdirSync(paths.mount, { recursive: true });

  const layers = new Layers(paths.layers, cacheBytes, log);
  const snapshots = new Snapshots(paths.snapshots, layers, log);
  await snapshots.load();
  const pins = new Pins(paths.pins, snapshots, log);
  snapshots.sweep();
  layers.trim();
  const disks = new DiskGuard(paths.vms, diskWaitMs, log);
  const attachments = new Attachments(paths, layers, snapshots, disks);
  const capturer = new Capturer(paths, layers, snapshots, pins, disks, attachments);
  const lease = new LeaseGuard(() => attachments.vmIds().map((vmId) => join(paths.vms, vmId)), log);
  const threads = Math.min(16, 2 * availableParallelism());
  addon().mount(paths.mount, threads, layers.noteMiss.bind(layers), disks.noteHold.bind(disks));

  const parts = {
    instance: randomId(),
    layers,
    snapshots,
    pins,
    attachments,
    capturer,
    lease,
    disks,
    workingSets: new StoredWorkingSets(snapshots),
  };
  const server = createServer((socket) => {
    serve(socket, parts);
  });
  await once(server.listen(paths.socket), 'listening');
}
