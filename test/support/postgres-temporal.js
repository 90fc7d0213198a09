/** Temporal's real server on PostgreSQL, with the deployment files' settings and set-up. It demands a client's certificate. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { findTemporal } from '../../dist/infra/setup/programs.js';
import { inCache } from './long-tools.js';
import { Child, repository, runToEnd, scratchFolder } from './processes.js';
import { composeServices, temporalServerFolder } from './temporal-release.js';
import { until } from './wait.js';

export const postgresPrograms = inCache('postgres-16/bin');
/** PostgreSQL refuses to be root, and another user could not read the cache. */
const notAsRoot = ['unshare', '--map-user=1000', '--map-group=1000'];

/** An authority, and a certificate that it has signed for localhost. */
export function makeCertificates(folder, name) {
  const [ca, caKey, cert, key] = ['ca.pem', 'ca.key', 'cert.pem', 'cert.key'].map((end) =>
    join(folder, `${name}-${end}`),
  );
  const make = (...flags) =>
    execFileSync('openssl', ['req', '-x509', '-newkey', 'rsa:2048', '-nodes', '-days', '2', ...flags], {
      stdio: 'pipe',
    });
  make('-subj', `/CN=${name} authority`, '-out', ca, '-keyout', caKey);
  const uses = ['subjectAltName=DNS:localhost', 'basicConstraints=CA:FALSE', 'extendedKeyUsage=serverAuth,clientAuth'];
  make(
    '-subj',
    `/CN=${name}`,
    '-CA',
    ca,
    '-CAkey',
    caKey,
    '-out',
    cert,
    '-keyout',
    key,
    ...uses.flatMap((use) => ['-addext', use]),
  );
  return { ca, cert, key };
}

export class PostgresTemporal {
  folder = scratchFolder();
  tls = makeCertificates(this.folder, 'cluster');
  /** For Coppice. */
  variables = {
    COPPICE_TEMPORAL_ADDRESS: 'localhost:7233',
    COPPICE_TEMPORAL_CA_FILE: this.tls.ca,
    COPPICE_TEMPORAL_CERT_FILE: this.tls.cert,
    COPPICE_TEMPORAL_KEY_FILE: this.tls.key,
  };
  #own = {
    ...composeServices['temporal-namespace'].environment,
    ...composeServices.temporal.environment,
    PATH: [
      temporalServerFolder,
      postgresPrograms,
      dirname(findTemporal(readConfig(process.env))),
      process.env.PATH,
    ].join(':'),
    POSTGRES_SEEDS: '127.0.0.1',
    POSTGRES_PWD: 'unused',
    PGHOST: '127.0.0.1',
    PGUSER: 'temporal',
    PGDATA: join(this.folder, 'postgres'),
    DYNAMIC_CONFIG_FILE_PATH: join(repository, 'infra/kubernetes/temporal-settings.yaml'),
    BIND_ON_IP: '127.0.0.1',
    LOG_LEVEL: 'error',
    TEMPORAL_ADDRESS: 'localhost:7233',
  };

  /** In the folder, with PostgreSQL's programs and variables. */
  async sh(script, variables) {
    const { status, stdout, stderr } = await runToEnd(
      ['sh', '-ec', script],
      { ...this.#own, ...variables },
      { cwd: this.folder },
    );
    assert.equal(status, 0, stdout + stderr);
    return stdout.trim();
  }

  async startEmptyDatabase() {
    await this.database?.kill('SIGQUIT');
    await this.sh(`rm -rf "$PGDATA"; ${notAsRoot.join(' ')} initdb --username temporal --auth trust --no-sync`);
    this.database = new Child([...notAsRoot, 'postgres', '-k', this.folder], this.#own);
    await until('PostgreSQL answers', () => this.sh('pg_isready'));
  }

  async startServer() {
    const { ca, cert, key } = this.tls;
    const setUp = readFileSync(join(repository, 'infra/kubernetes/temporal-setup.sh'), 'utf8');
    writeFileSync(join(this.folder, 'setup.sh'), setUp.replace('/etc/temporal', temporalServerFolder));
    await this.sh('sh setup.sh schema');
    const tls = { SERVER_CERT: cert, SERVER_KEY: key, SERVER_CA_CERT: ca, FRONTEND_CERT: cert, FRONTEND_KEY: key };
    const demands = { CLIENT1_CA_CERT: ca, CLIENT2_CA_CERT: ca, REQUIRE_CLIENT_AUTH: 'true' };
    const names = { INTERNODE_SERVER_NAME: 'localhost', FRONTEND_SERVER_NAME: 'localhost' };
    const variables = Object.entries({ ...tls, ...demands, ...names }).map(([name, value]) => [
      `TEMPORAL_TLS_${name}`,
      value,
    ]);
    this.server = new Child(['temporal-server', '--allow-no-auth', 'start'], {
      ...this.#own,
      ...Object.fromEntries(variables),
    });
    const client = { TEMPORAL_TLS_CA: ca, TEMPORAL_TLS_CERT: cert, TEMPORAL_TLS_KEY: key };
    const died = this.server.closed.then(({ stdout, stderr }) => assert.fail((stdout + stderr).slice(-3000)));
    await Promise.race([this.sh('sh setup.sh namespace', client), died]);
  }

  async destroy() {
    await this.server?.kill();
    await this.database?.kill('SIGQUIT');
    rmSync(this.folder, { recursive: true });
  }
}
