/**
 * Makes an image's disk one layer at a time. Each is a stage: a snapshot of the disk alone, on top of the one before, and
 * cached by the hashes of all the layers so far. Images with the same first layers thus share those pages, in the store
 * and on hosts, and only the layers beyond are fetched.
 */
import { existsSync } from 'node:fs';
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { buildLimits, type Stage } from '../../domain/templates/build.js';
import { namedPin } from '../../storage/daemon/protocol.js';
import type { BuildVmParts } from './build-vms.js';
import { addToDisk, diskMbFor, makeDisk } from './image-disk.js';
import { layersIn, pretendToHave, showOnly } from './image-layout.js';
import type { LayerFacts } from './layer-facts.js';
import { runProgram, type Workplace } from './programs.js';
import type { CacheParts, StageCache, StageJob } from './stage-cache.js';

/** Few images unpack to more than so many times their blobs. One that does is unpacked whole. */
const growth = 4;
/** Docker's own limit is about this. */
const maxLayers = 128;
/** How many of an image's layers its snapshots name. */
const namedLayers = 4;
/** A snapshot needs a machine. This one is never run. */
const noGuest = { cpuCount: 1, memoryMb: 128 };

export interface LayerPlan {
  readonly layers: readonly LayerFacts[];
  readonly roomMb: number;
  readonly minFreeDiskMb: number;
  /** Those of the first layers, which need not be made. */
  readonly cached: readonly Stage[];
}

type Unpacking = <Value>(place: Workplace, work: (place: Workplace) => Promise<Value>) => Promise<Value>;

const inputsOf = ({ layers, roomMb, minFreeDiskMb }: Omit<LayerPlan, 'cached'>, at: number): unknown[] => [
  'layer',
  layers.slice(0, at + 1).map(({ diffId }) => diffId),
  roomMb,
  minFreeDiskMb,
];

/** A container may lack them. */
async function hasLoopDevices(place: Workplace): Promise<boolean> {
  const free = await runProgram(place, '', ['losetup', '--find']).catch(ignore);
  return free !== undefined && existsSync(free.toString().trim());
}

export class ImageLayers {
  constructor(
    private readonly parts: BuildVmParts & CacheParts,
    private readonly cache: StageCache,
    private readonly unpacking: Unpacking,
  ) {}

  /** Call before the layers are pulled. Gives nothing if the image must be unpacked whole. */
  async plan(
    job: StageJob,
    place: Workplace,
    layers: readonly LayerFacts[],
    minFreeDiskMb: number,
  ): Promise<LayerPlan | undefined> {
    if (layers.length === 0 || layers.length > maxLayers) return undefined;
    if (layers.length > 1 && !(await hasLoopDevices(place))) {
      job.log.say('The host has no loop device, so the image will share no layer with others', 'warn');
      return undefined;
    }
    const likelyMb = (growth * layers.reduce((sum, { bytes }) => sum + bytes, 0)) / 2 ** 20;
    const roomMb = buildLimits.imageClassesMb.find((mb) => mb >= likelyMb) ?? buildLimits.imageMb;
    const shape = { layers, roomMb, minFreeDiskMb };
    const cached: Stage[] = [];
    while (cached.length < layers.length) {
      const found = await this.cache.find(job, inputsOf(shape, cached.length));
      if (!found) break;
      cached.push(found);
    }
    const needed = layers.slice(cached.length).map(({ digest }) => digest);
    await pretendToHave(
      place,
      layers.map(({ digest }) => digest).filter((digest) => !needed.includes(digest)),
    );
    if (cached.length > 0) job.log.say(`CACHED ${cached.length} of the image's ${layers.length} layer(s)`);
    return { ...shape, cached };
  }

  /** Call once they are. Gives the stage of the last. */
  async unpack(job: StageJob, place: Workplace, plan: LayerPlan): Promise<Stage> {
    const blobs = await layersIn(place);
    const stages = [...plan.cached];
    for (const [at, { diffId }] of [...plan.layers.entries()].slice(stages.length)) {
      const blob = blobs[at];
      if (!blob) throw new CoppiceError('BadRequest', 'The image has fewer layers than it says');
      const title = `Layer ${at + 1} of ${plan.layers.length} (${diffId})`;
      const make = async (): Promise<Stage> => {
        await showOnly(place, blob, diffId);
        return this.unpacking(place, (guarded) => this.#make(guarded, plan, stages.at(-1)));
      };
      stages.push(await this.cache.getOnceInFleet(job, title, inputsOf(plan, at), make));
    }
    const [top] = stages.slice(-1) as [Stage];
    const layerIds = stages.slice(-namedLayers).map(({ snapshot }) => snapshot.snapshotId);
    return { ...top, snapshot: { ...top.snapshot, layerIds } };
  }

  #make(place: Workplace, { roomMb, minFreeDiskMb }: LayerPlan, beneath: Stage | undefined): Promise<Stage> {
    const { vms, storage, fetcher, keys, hostId } = this.parts;
    const machine = { ...noGuest, diskMb: diskMbFor(roomMb, minFreeDiskMb), platform: vms.driver.platform };
    const make = () =>
      vms.create(async (vmId) => {
        if (beneath) {
          const { diskFile } = await storage.call('attach', vmId, beneath.snapshot.snapshotId);
          await addToDisk(place, diskFile, minFreeDiskMb);
        } else {
          await storage.call('attachImage', vmId, (await makeDisk(place, minFreeDiskMb, roomMb)).file);
        }
        const taken = { snapshotId: randomId(), takenAt: Date.now() };
        const pins = { [namedPin(taken.snapshotId)]: { ...taken, publish: true } };
        await storage.call('capture', { ...taken, vmId, machine, deviceState: '', pins });
        return {
          snapshot: { ...taken, hostId },
          machine,
          defaults: { user: '', workdir: '', environment: keys.seal({}) },
        };
      });
    return beneath ? fetcher.withSnapshot(beneath.snapshot.snapshotId, make) : make();
  }
}
