import { RlCatalog } from '../rl/rl-catalog.js';
import type { ObjectStore } from '../stores/object-store.js';
import { ApiKeys } from '../teams/api-keys.js';
import { Secrets } from '../teams/secrets.js';
import { Tallies } from '../teams/tallies.js';
import { Teams } from '../teams/teams.js';
import { Volumes } from '../volumes/volumes.js';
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
  readonly teams: Teams;
  readonly apiKeys: ApiKeys;
  readonly tallies: Tallies;
  readonly secrets: Secrets;
  readonly volumes: Volumes;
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
    this.teams = new Teams(store);
    this.apiKeys = new ApiKeys(store);
    this.tallies = new Tallies(store);
    this.secrets = new Secrets(store);
    this.volumes = new Volumes(store);
    this.templates = new Templates(store, this.teams);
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
