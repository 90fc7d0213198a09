import { appendFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { Client as TemporalClient, Connection } from '@temporalio/client';
import { readConfig } from '../../dist/domain/process/config.js';
import { findTemporal } from '../../dist/infra/setup/programs.js';
import { devServerCommand } from '../../dist/infra/temporal-dev-server.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { openStore } from '../../dist/storage/stores/open-store.js';
import { Client } from './client.js';
import { recordHistories } from './histories.js';
import { freePorts } from './local.js';
import { Child, coppiceCommand, scratchFolder } from './processes.js';
import { S3 } from './s3.js';
import { requireNone, strayTransitionsIn } from './transitions.js';
import { until } from './wait.js';

const apiKey = `e2b_${'0123456789'.repeat(4)}`;
const namespace = 'coppice-test';

/** Temporal, S3, `coppice worker` and two `coppice api` replicas, as separate processes. It has no hosts. */
export class ControlPlane extends Client {
  folder = scratchFolder();
  #commands = {};
  /** Of the release that processes are started from. */
  command = coppiceCommand;
  children = {};
  temporalFlags = [];
  /** By process, beyond those of all. */
  ownSettings = {};

  constructor(port) {
    super(`http://127.0.0.1:${port}`, apiKey);
    this.port = port;
    this.replica = new Client(`http://127.0.0.1:${port + 3}`, apiKey);
  }

  /** Temporal and S3 listen on `address`. */
  async open(address, variables) {
    const devServer = {
      databaseFile: join(this.folder, 'temporal.sqlite'),
      // The dev server finds its own parts on loopback, so any other address has to be all of them.
      ip: address === '127.0.0.1' ? address : '0.0.0.0',
      port: this.port + 1,
      uiPort: this.port + 2,
    };
    // The search attributes are left out, for the worker to add.
    const temporal = devServerCommand({ ...devServer, program: findTemporal(readConfig(process.env)) }).filter(
      (word) => !/^(--search-attribute|Coppice)/.test(word),
    );
    this.#commands = {
      temporal: [...temporal, '--namespace', namespace, '--headless', ...this.temporalFlags],
      worker: ['worker'],
      'second-worker': ['worker'],
      api: ['api', '--port', this.port],
      replica: ['api', '--port', this.port + 3],
    };
    this.start('temporal');
    this.s3 = await S3.start(address);
    this.settings = {
      ...this.s3.variables,
      COPPICE_TEMPORAL_ADDRESS: `${address}:${this.port + 1}`,
      COPPICE_TEMPORAL_NAMESPACE: namespace,
      COPPICE_SECRET: 'a secret for tests, long enough to pass',
      COPPICE_API_KEY: apiKey,
      ...variables,
    };
    Object.assign(process.env, this.s3.variables);
    this.catalog = new Catalog(await openStore(readConfig(this.settings)));
    for (const name of ['worker', 'api', 'replica']) this.start(name);
    await Promise.all(
      ['worker', 'api', 'replica'].map((name) => this.children[name].awaitOutput(/"(listening|polling)"/)),
    );
  }

  static async start(address = '127.0.0.1', variables = {}, fields = {}) {
    const plane = Object.assign(new this(await freePorts(4)), fields);
    await plane.open(address, variables).catch(async (error) => {
      await plane.destroy();
      throw error;
    });
    return plane;
  }

  start(name) {
    const command = [...(name === 'temporal' ? [] : this.command), ...this.#commands[name]];
    const child = (this.children[name] = new Child(command, {
      ...this.ownSettings[name],
      ...this.settings,
    }));
    child.process.stderr.on('data', (data) => appendFileSync(join(this.folder, `${name}.log`), data));
  }

  async withTemporal(work) {
    const connection = await until('Temporal answers', () =>
      Connection.connect({ address: this.settings.COPPICE_TEMPORAL_ADDRESS }),
    );
    try {
      return await work(new TemporalClient({ connection, namespace }));
    } finally {
      await connection.close();
    }
  }

  async destroy() {
    await recordHistories(this);
    await Promise.all([...Object.values(this.children).map((child) => child.kill()), this.s3?.stop()]);
    const strays = strayTransitionsIn(join(this.folder, 'worker.log'));
    if (process.env.KEEP_TEST_DATA) console.error(`Kept ${this.folder}`);
    else rmSync(this.folder, { recursive: true, force: true });
    requireNone(strays);
  }
}
