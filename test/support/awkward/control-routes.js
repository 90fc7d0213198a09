/** The control plane's routes: their schemas come from the API, and what they refer to from here. */
import { z } from 'zod';
import { networkSchema } from '../../../dist/api/routes/network.js';
import { requirePlain } from '../../../dist/domain/json.js';
import { file, tarOf } from '../images.js';
import { sleep, until } from '../wait.js';
import { objectOf } from './places.js';
import { archive, idleWebhook, lightTask, newName } from './things.js';
import { effort, toJson } from './values.js';

const text = { type: 'string' };
const textsNamed = (names) => Object.fromEntries(names.map((name) => [name, text]));
const jsonSchemaOf = (schema) => z.toJSONSchema(schema, { io: 'input', unrepresentable: 'any' });

/** The first whose pattern matches gives a route its usual values. */
const needs = [
  [/^POST \/(volumes|secrets|coppice\/v1\/teams)$/, () => ({ 'body.name': newName() })],
  [/volumes\/\{id/, async (things) => ({ id: (await things.volume()).volumeID })],
  [
    /volumecontent/,
    async (things, _place, _surroundings, name) => {
      const { volumeID, token } = await things.volume();
      const path = { 'POST dir': `/${newName()}`, 'PUT file': `/${newName()}`, 'GET dir': '/' }[
        name.replace(/\/.*\//, '')
      ];
      return { id: volumeID, 'query.path': path ?? '/file', 'headers.authorization': `Bearer ${token}` };
    },
  ],
  [/secrets\/\{id/, async (things) => ({ id: (await things.secret()).secretID })],
  [/webhooks$/, () => ({ url: idleWebhook.url, 'body.enabled': false })],
  [/webhooks\/\{id/, async (things) => ({ id: (await things.webhook()).id })],
  [/teams\/\{id/, async (things) => ({ id: (await things.team()).name })],
  [/keys\/\{id/, async (things) => ({ id: (await things.local.call('POST', '/coppice/v1/keys')).keyId })],
  [
    /^POST \/(v2\/)?sandboxes$/,
    async (things) => ({
      'body.timeout': 3600,
      'volumeMounts.0.name': (await things.volume()).name,
      'volumeMounts.0.path': '/data',
    }),
  ],
  [/^GET \/sandboxes\/metrics/, async (things) => ({ sandbox_ids: (await things.sandbox()).sandboxID })],
  [
    /sandboxes\/.*resume$/,
    async (things) => ({ id: (await things.sandbox('paused')).sandboxID, 'body.timeout': 3600 }),
  ],
  [/rollback$/, async (things) => ({ snapshotID: await things.snapshot(), id: (await things.sandbox()).sandboxID })],
  [/sandboxes\/\{id/, async (things) => ({ id: (await things.sandbox()).sandboxID })],
  [/^POST \/v3\/templates/, () => ({ 'body.name': 'asked' })],
  [
    /\{buildId/,
    async (things, place) => ({
      id: 'built',
      buildId: (await things.build()).buildID,
      'steps.0.type': 'RUN',
      'body.steps.0.args': ['true'],
      'context.0': 'files',
      ...(place.includes('buildKit') && { 'body.docker': { guest: 'container' }, text: 'FROM scratch' }),
    }),
  ],
  [
    /\{hash/,
    async (things) => {
      const { searchParams } = new URL((await (await things.build()).link('more')).url);
      const proof = Object.fromEntries([...searchParams].map(([name, value]) => [`query.${name}`, value]));
      return { id: (await things.build()).templateID, hash: 'more', ...proof };
    },
  ],
  [
    /templates\/(tags|.*\{id)/,
    async (things) => {
      const name = await things.snapshot();
      return { id: name, target: name, name };
    },
  ],
  // With one host, a sandbox has nowhere to go.
  [/^POST .*drain$/, (things) => things.local.killAll().then(() => ({ id: 'local-1' }))],
  [/task-sets$/, () => ({ body: tarOf([file('source/a.jsonl', JSON.stringify(lightTask))]) })],
  [/hosts\/.*sandboxes$/, async (things) => ({ id: 'local-1', sandboxId: (await things.sandbox()).sandboxID })],
  [/hosts\/\{id/, () => ({ id: 'local-1' })],
  [
    /\/(tasks|episodes|rollouts)$/,
    async (things, place, { modelUrl }) => {
      const task = await things.task();
      const files = await things.taskFiles();
      return {
        files,
        baseUrl: modelUrl,
        ...(!place.startsWith('body.task.') && { task }),
        ...(!place.startsWith('body.tasks.0.') && { 'tasks.0': task, 'body.tasks': [task] }),
        command: 'true',
        verify: 'true',
        template: 'base',
        ...(place.startsWith('body.tree') && { 'body.groupSize': 2 }),
        path: '/tmp/x',
        'body.verifier.scoresExitCode': true,
        'body.environment.healthcheck.retries': 0,
        'body.verifier.environment.healthcheck.retries': 0,
      };
    },
  ],
  // An open one would rightly wait for as long as `wait` says, and has a step with no tokens.
  [/^GET .*episodes\/\{id\}(\/sequences)?$/, async (things) => ({ id: (await things.finishedRollout()).episodeId })],
  [/advance$/, async (things) => ({ id: await things.episodeOfSubtasks(), 'body.subtask': 0 })],
  [
    /episodes\/\{id/,
    async (things) => {
      const { episodeId, nextIndex } = await things.episode();
      return { id: episodeId, 'path.index': 0, 'body.index': nextIndex, 'body.command': 'true', 'body.path': '/home' };
    },
  ],
  [
    /rollouts\/.*(results|sequences|retry|regrade|\{other\})$/,
    async (things) => {
      const { rolloutId } = await things.finishedRollout();
      return { id: rolloutId, other: rolloutId, 'body.tasks': ['t'] };
    },
  ],
  [/^GET .*rollouts.*removal$/, async (things) => ({ id: await things.removedRollout() })],
  [/rollouts.*removal$/, async (things) => ({ id: (await things.finishedRollout()).rolloutId })],
  [/rollouts\/\{id/, async (things) => ({ id: (await things.rollout()).rolloutId })],
];

async function useSandbox(call, { sandboxID, envdAccessToken }) {
  const headers = { 'e2b-sandbox-id': sandboxID, 'x-access-token': envdAccessToken };
  await call('GET', '/files?path=/etc/passwd', undefined, headers);
  await call('GET', `/sandboxes/${sandboxID}`);
  await call('GET', `/coppice/v1/sandboxes/${sandboxID}/tree?details=true`);
  await call('DELETE', `/sandboxes/${sandboxID}`);
}

async function useEpisode(call, { episodeId }) {
  const path = `/coppice/v1/episodes/${episodeId}`;
  await call('POST', `${path}/steps`, { index: 0, command: 'true' });
  await call('POST', `${path}/grade`);
  await call('DELETE', path);
  await call('GET', `${path}/trajectory`);
}

/** Some rightly take hours, so each gets a while, and is then cancelled. */
async function letRun(hasEnded) {
  for (let look = 0; look < 30 * Math.min(effort, 5) && !(await hasEnded()); look++) await sleep(100);
}

async function letJobRun(call, path) {
  const hasEnded = async () => (await call('GET', path)).state !== 'running';
  await letRun(hasEnded);
  await call('DELETE', path);
  await until('the job ends', hasEnded);
}

/** What was accepted is then used, since a value may do its harm only later, and is cleared away. */
const sequels = [
  [/^POST .*webhooks$/, (call, { id }) => call('DELETE', `/events/webhooks/${id}`)],
  [/episodes.*fork$/, (call, { sandboxId }) => call('DELETE', `/sandboxes/${sandboxId}`)],
  [/^POST .*blame$/, (call, _answer, { id }) => letJobRun(call, `/coppice/v1/episodes/${id}/blame`)],
  [
    /^POST .*rollouts.*removal$/,
    (call, _answer, { id }) =>
      until('it is gone', async () => (await call('GET', `/coppice/v1/rollouts/${id}/removal`)).state !== 'running'),
  ],
  [/^POST .*regrade$/, (call, _answer, { id }) => letJobRun(call, `/coppice/v1/rollouts/${id}/regrade`)],
  [/^POST \/(v2\/)?sandboxes$/, useSandbox],
  [/fork$/, (call, children) => Promise.all(children.map(({ sandbox }) => sandbox && useSandbox(call, sandbox)))],
  [/snapshots$/, (call) => call('GET', '/snapshots')],
  [/^POST \/v3\/templates/, (call) => call('GET', '/templates')],
  [
    /^POST \/v2\/templates/,
    async (call, _answer, { buildId }) => {
      const path = `/templates/built/builds/${buildId}`;
      await letRun(async () => (await call('GET', `${path}/status`))?.status !== 'building');
      await call('POST', `/coppice/v1${path}/cancel`);
    },
  ],
  [
    /^POST .*drain$/,
    async (call) => {
      const path = '/coppice/v1/hosts/local-1/drain';
      await until('the drain ends', async () => (await call('GET', path)).state !== 'running');
      await call('DELETE', path);
    },
  ],
  [
    /^POST .*\/tasks$/,
    async (call, { taskId }) => {
      const episode = await call('POST', '/coppice/v1/episodes', { task: taskId });
      if (episode) await useEpisode(call, episode);
    },
  ],
  [/^POST .*\/episodes$/, useEpisode],
  [
    /branch$/,
    (call, all) => Promise.all(all.map(({ episodeId }) => call('DELETE', `/coppice/v1/episodes/${episodeId}`))),
  ],
  [/steps$/, (call, _answer, { id }) => call('GET', `/coppice/v1/episodes/${id}/trajectory`)],
  [
    /^POST .*\/(rollouts|retry)$/,
    async (call, { rolloutId }) => {
      const path = `/coppice/v1/rollouts/${rolloutId}`;
      const read = () => call('GET', path);
      await until('an episode runs', () => read().then((view) => !view || view.endedAt || view.progress.running > 0));
      await letRun(async () => (await read())?.endedAt);
      await call('POST', `${path}/cancel`);
      await call('GET', `${path}/results`);
    },
  ],
];

const firstFor = (table, name) => table.find(([pattern]) => pattern.test(name))?.[1];

/** These start, stop or save a VM, so fewer of their requests may be accepted. */
const costlyPattern =
  /^(DELETE .*\{id\}|POST .*(sandboxes|resume|pause|timeout|fork|snapshots|checkpoint|rollback|\{buildId\}|task-sets|tasks|episodes|steps|branch|grade|advance|diff|blame|rollouts|retry|cancel|drain|gc))$/;

function routeOf(method, path, { querystring: query, body, takesArchive, takesKey } = {}) {
  const name = `${method} ${path}`;
  const asGet = name.replace(/^HEAD/, 'GET');
  const inPath = [...path.matchAll(/\{(\w+)\}/g)].map(([, parameter]) => parameter);
  const bodySchema = body ? jsonSchemaOf(body) : {};
  // The route checks this field in a second pass.
  if (bodySchema.properties?.network) bodySchema.properties.network = jsonSchemaOf(networkSchema);
  const querySchema = query
    ? jsonSchemaOf(query)
    : objectOf(textsNamed(path.includes('{hash') ? ['expires', 'signature'] : ['x']));
  const headers = [
    'content-type',
    ...(takesKey ? ['idempotency-key'] : []),
    ...(query?.shape.wait ? ['coppice-wait'] : []),
  ];
  if (path.includes('{hash')) headers.push('x-forwarded-host');
  if (path.startsWith('/volumecontent')) headers.push('authorization');
  const parts = {
    path: objectOf(textsNamed(inPath), inPath),
    query: querySchema,
    headers: objectOf(textsNamed([...headers, 'x-api-key'])),
    ...(!/GET|HEAD|TRACE/.test(method) && { body: bodySchema }),
  };
  return {
    name,
    method,
    path,
    schema: objectOf(parts, ['path', 'query', 'headers', ...(body || takesArchive ? ['body'] : [])]),
    isCostly: costlyPattern.test(name),
    usual: async (...given) => ({
      templateID: 'base',
      'body.timeout': 3600,
      'dnsServers.0': '127.0.0.1',
      ...(takesArchive && { body: archive }),
      ...(await firstFor(needs, asGet)?.(...given, asGet)),
    }),
    sequel: firstFor(sequels, name),
    /** Whether its checks let a body through. */
    takes(given) {
      try {
        const parsed = JSON.parse(toJson(given ?? {}));
        requirePlain(parsed, path.endsWith('/steps'));
        return body?.safeParse(parsed).success ?? true;
      } catch {
        return false;
      }
    },
  };
}

/** One for each registered route. `isDocumented` is false for those that the OpenAPI document leaves out. */
export function controlRoutes(registered) {
  return registered.map(([method, served, schema]) => {
    const path = served.replace(/\/\*$/, '/{rest}').replace(/:(\w+)/g, '{$1}');
    return { ...routeOf(method, path, schema), isDocumented: method !== 'HEAD' && schema?.summary !== undefined };
  });
}
