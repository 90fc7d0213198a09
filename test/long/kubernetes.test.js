/** A real API server, controllers and scheduler take the manual's commands. The nodes are only records, so no pod runs. */
import assert from 'node:assert/strict';
import { generateKeyPairSync } from 'node:crypto';
import { existsSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import { requireIsolation } from '../support/isolate.js';
import { inCache } from '../support/long-tools.js';
import { Child, repository, runToEnd, scratchFolder } from '../support/processes.js';
import { until } from '../support/wait.js';

const programs = inCache('kubernetes/bin');

describe('Kubernetes', { skip: !existsSync(programs) && 'SKIPPED: its servers need micromamba.' }, () => {
  const folder = scratchFolder();
  const variables = { PATH: `${programs}:${process.env.PATH}`, HOME: folder, KUBECONFIG: join(folder, 'kubeconfig') };
  const servers = [];
  const write = (name, text) => writeFileSync(join(folder, name), text);
  const serve = (line) => servers.push(new Child(line.split(/\s+/), variables, { cwd: folder }));
  const attempt = (script) => runToEnd(['sh', '-ec', script], variables, { cwd: folder });
  /** A warning, such as that of a deprecated field, fails it too. */
  async function sh(script) {
    const { status, stdout, stderr } = await attempt(script);
    assert.deepEqual([status, stderr], [0, '']);
    return stdout;
  }
  const pods = async () => JSON.parse(await sh('kubectl -n coppice get pods -o json')).items;

  async function addNode(name) {
    const room = { cpu: '16', memory: '64Gi', pods: '110' };
    const status = { capacity: room, allocatable: room, conditions: [{ type: 'Ready', status: 'True' }] };
    write('node.json', JSON.stringify({ apiVersion: 'v1', kind: 'Node', metadata: { name }, status }));
    await sh('kubectl create -f node.json');
  }

  before(async () => {
    requireIsolation();
    write(
      'accounts.key',
      generateKeyPairSync('rsa', { modulusLength: 2048 }).privateKey.export({ type: 'pkcs1', format: 'pem' }),
    );
    write('tokens.csv', 'for-the-test,admin,admin,system:masters\n');
    await sh(`kubectl config set-cluster test --server https://127.0.0.1:6443 --insecure-skip-tls-verify
      kubectl config set-credentials admin --token for-the-test
      kubectl config set-context test --cluster test --user admin; kubectl config use-context test`);
    serve('etcd --data-dir etcd');
    serve(`kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs --bind-address 127.0.0.1
      --advertise-address 192.0.2.1 --service-cluster-ip-range 10.96.0.0/16 --token-auth-file tokens.csv
      --authorization-mode RBAC --allow-privileged --disable-admission-plugins TaintNodesByCondition
      --service-account-issuer test --service-account-key-file accounts.key --service-account-signing-key-file accounts.key`);
    await until('the API server is ready', () => sh('kubectl get --raw /readyz'), 180_000).catch(() =>
      assert.fail(servers.map(({ stderr }) => stderr.slice(-1500)).join('\n')),
    );
    const common = '--kubeconfig kubeconfig --leader-elect=false --secure-port 0';
    serve(`kube-controller-manager ${common} --controllers *,-node-lifecycle-controller`);
    serve(`kube-scheduler ${common}`);
    for (const name of ['for-hosts', 'for-the-rest']) await addNode(name);
  });
  after(async () => {
    await Promise.all(servers.map((server) => server.kill()));
    rmSync(folder, { recursive: true });
  });

  test("the manual's commands are accepted, and every pod is admitted and placed", async (t) => {
    t.diagnostic(await sh('kube-apiserver --version'));
    symlinkSync(join(repository, 'infra'), join(folder, 'infra'));
    write('secrets.env', 'COPPICE_SECRET=unused\n');
    write('postgres.env', 'POSTGRES_SEEDS=unused\n');
    const manual = readFileSync(join(repository, 'docs/deployment.md'), 'utf8');
    await sh(/## Kubernetes\n[^]*?```sh\n([^]*?)```/.exec(manual)[1].replaceAll('<name>', 'for-hosts'));

    const places = async () => (await pods()).map(({ spec }) => `${spec.containers[0].name} ${spec.nodeName}`).sort();
    const others = ['api', 'api', 'namespace', 'temporal', 'worker', 'worker'].map((name) => `${name} for-the-rest`);
    const expected = [...others, 'host for-hosts'].sort();
    await until('all are placed', async () => assert.deepEqual(await places(), expected) ?? true, 120_000);
  });

  test('every secret and map that a pod names exists', async () => {
    const named = [...JSON.stringify(await pods()).matchAll(/"(secret|configMap)(?:Ref)?":{[^{}]*"name":"([\w-]+)"/g)];
    const names = new Set(named.map(([, kind, name]) => `${kind}/${name}`));
    assert.equal(names.size, 4);
    await sh(`kubectl -n coppice get ${[...names].join(' ')}`);
  });

  test('the files fit the schemas strictly, where a misspelt field does not', async () => {
    const apply = 'kubectl apply --validate=strict --dry-run=server -f -';
    await sh(`kubectl kustomize infra/kubernetes | ${apply}`);
    const { stderr } = await attempt(
      `kubectl kustomize infra/kubernetes | sed s/readinessProbe/readyProbe/ | ${apply}`,
    );
    assert.match(stderr, /unknown field.*readyProbe/);
  });
});
