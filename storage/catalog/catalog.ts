import { RlCatalog } from '../rl/rl-catalog.js';
import type { ObjectStore } from '../stores/object-store.js';
import { BuildLogs } from './build-logs.js';
import { Builds } from './builds.js';
import { Checkpoints } from './checkpoints.js';
import { Fleet } from './fleet.js';
import { Indexes } from './indexes.js';
import { Lineage } from './lineage.js';
import { StepCache } from './step-cache.js';
import { Templates } from './templates.js';
import { Uploads } from './uploads.js';

/** Everything in the object store that is a name rather than bytes. */
export class Catalog {
  readonly templates: Templates;
  readonly builds: Builds;
  readonly buildLogs: BuildLogs;
  readonly stepCache: StepCache;
  readonly uploads: Uploads;
  readonly checkpoints: Checkpoints;
  readonly fleet: Fleet;
  readonly lineage: Lineage;
  readonly indexes: Indexes;
  readonly rl: RlCatalog;

  constructor(readonly store: ObjectStore) {
    this.templates = new Templates(store);
    this.builds = new Builds(store);
    this.buildLogs = new BuildLogs(store);
    this.stepCache = new StepCache(store);
    this.uploads = new Uploads(store);
    this.checkpoints = new Checkpoints(store);
    this.fleet = new Fleet(store);
    this.lineage = new Lineage(store);
    this.indexes = new Indexes(store);
    this.rl = new RlCatalog(store);
  }
}
