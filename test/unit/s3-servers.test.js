/** The ways in which S3 servers differ, fail and refuse. */
import assert from 'node:assert/strict';
import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { z } from 'zod';
import { deferred } from '../../dist/domain/async.js';
import { readConfig, toVariables } from '../../dist/domain/process/config.js';
import { Fleet } from '../../dist/storage/catalog/fleet.js';
import { Records } from '../../dist/storage/stores/records.js';
import { checkStore, UnsafeStore } from '../../dist/storage/stores/store-check.js';
import { scratchFolder } from '../support/processes.js';
import { awsVariables, s3Error, S3StandIn } from '../support/s3-stand-in.js';
import { sleep, until } from '../support/wait.js';

const text = (value) => Buffer.from(value);
const counters = (store) => new Records(store, 'counters/', z.number());
const increment = (records) => records.update('n', (value = 0) => value + 1);

test('a refusal is final and gives its cause without the secret, and an outage may pass', async (t) => {
  const s3 = await S3StandIn.start(t);
  const store = await s3.open();
  for (const [status, code, type] of [
    [403, 'AccessDenied', 'StoreRefused'],
    [403, 'InvalidAccessKeyId', 'StoreRefused'],
    [403, 'SignatureDoesNotMatch', 'StoreRefused'],
    [400, 'ExpiredToken', 'StoreRefused'],
    [404, 'NoSuchBucket', 'StoreRefused'],
    [301, 'PermanentRedirect', 'StoreRefused'],
    [400, 'AuthorizationHeaderMalformed', 'StoreRefused'],
    [400, 'RequestTimeout', 'Unavailable'],
    [500, 'InternalError', 'Unavailable'],
    [503, 'SlowDown', 'Unavailable'],
  ]) {
    s3.intercept = () => s3Error(status, code, `${code} for ${awsVariables.AWS_SECRET_ACCESS_KEY}`);
    await assert.rejects(store.get('a'), { type, message: new RegExp(`bucket bucket.*${code} for \\[hidden]$`) });
  }
  s3.intercept = () => undefined;
  await assert.rejects(store.get('a'), { type: 'Unavailable' });
  const anonymous = await s3.open({ AWS_ACCESS_KEY_ID: '', AWS_SECRET_ACCESS_KEY: '' });
  await assert.rejects(anonymous.get('a'), { type: 'StoreRefused', message: /credentials/ });
});

test('records can be updated on a server that takes only bare ETags', async (t) => {
  const s3 = await S3StandIn.start(t);
  s3.matches = (given, object) => given === object?.tag;
  const store = await s3.open();
  await store.put('a', text('first'));
  const { version } = await store.get('a');
  assert.equal(await store.putIf('a', text('second'), version), true);
  assert.equal(await store.putIf('a', text('third'), version), false);
  assert.deepEqual([...s3.objects.keys()], ['a']);
});

test('a server whose conditions always pass, or never, is refused', async (t) => {
  const s3 = await S3StandIn.start(t);
  for (const [matches, message] of [
    [() => true, /ignores If-Match/],
    [(given) => !given.startsWith('"'), /ignores If-Match/],
    [() => false, /refuses If-Match/],
  ]) {
    s3.matches = matches;
    await assert.rejects((await s3.open()).putIf('a', text('a'), undefined), { type: 'StoreRefused', message });
    assert.deepEqual([...s3.objects.keys()], []);
  }
});

test('a server that does not implement conditions is unsafe', async (t) => {
  const s3 = await S3StandIn.start(t);
  s3.intercept = ({ headers }, answerAsUsual) =>
    headers['if-none-match'] ? s3Error(501, 'NotImplemented') : answerAsUsual();
  await assert.rejects(checkStore(await s3.open()), UnsafeStore);
});

test('a write outlasts several dropped connections', async (t) => {
  const s3 = await S3StandIn.start(t);
  const records = counters(await s3.open());
  await increment(records);
  let drops = 5;
  s3.intercept = ({ method }, answer) => (method === 'PUT' && drops-- > 0 ? undefined : answer());
  assert.equal(await increment(records), 2);
});

test("an update whose answer is lost counts once, and a rival's equal write is not taken for it", async (t) => {
  const s3 = await S3StandIn.start(t);
  const records = counters(await s3.open());
  const rival = counters(await s3.open());
  const atNextWrite = (instead) => {
    const usual = s3.intercept;
    s3.intercept = async ({ method }, answer) => {
      if (method !== 'PUT') return answer();
      s3.intercept = usual;
      await instead(answer);
    };
  };
  await increment(records);
  atNextWrite((write) => write());
  assert.equal(await increment(records), 2);
  atNextWrite(() => increment(rival));
  assert.equal(await increment(records), 4);
});

test("the region is the setting's, the variable's, the profile's, or else us-east-1, in child processes too", async (t) => {
  const s3 = await S3StandIn.start(t);
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  const profiles = { AWS_CONFIG_FILE: join(folder, 'config') };
  writeFileSync(profiles.AWS_CONFIG_FILE, '[default]\nregion = eu-west-1\n[profile lab]\nregion = sa-east-1\n');
  for (const [region, variables] of [
    ['us-west-2', { ...profiles, AWS_REGION: 'eu-north-1', COPPICE_S3_REGION: 'us-west-2' }],
    ['eu-north-1', { ...profiles, AWS_REGION: 'eu-north-1', AWS_DEFAULT_REGION: 'ap-south-1' }],
    ['ap-south-1', { ...profiles, AWS_DEFAULT_REGION: 'ap-south-1' }],
    ['eu-west-1', profiles],
    ['us-east-1', {}],
  ]) {
    await (await s3.open({ ...variables, ...toVariables(readConfig(variables)) })).get('a');
    assert.equal(s3.heard.at(-1).authorization.split('/')[2], region);
  }
  const keys = 'aws_access_key_id = lab\naws_secret_access_key = lab-secret\n';
  writeFileSync(join(folder, 'credentials'), `[lab]\n${keys}`);
  const lab = { AWS_PROFILE: 'lab', AWS_SHARED_CREDENTIALS_FILE: join(folder, 'credentials'), AWS_ACCESS_KEY_ID: '' };
  await (await s3.open({ ...profiles, ...lab })).get('a');
  assert.match(s3.heard.at(-1).authorization, /Credential=lab\/\d+\/sa-east-1\//);
});

test('a burst of reads waits its turn without using up its time, and holds up no lease', async (t) => {
  const s3 = await S3StandIn.start(t);
  s3.objects.set('packs/a', { body: text('page'), tag: 'a' });
  const store = await s3.open({ COPPICE_TIME_SCALE: '2' });
  const read = () => store.getRange('packs/a', 0, 4).then(String, (error) => error.message);
  // Of their 10 s, the first 256 are held for 6, and so is the one behind them.
  const leaseRenewed = deferred();
  let held = 0;
  let mostHeld = 0;
  s3.intercept = async ({ url }, answer) => {
    if (!url.includes('packs/')) return answer();
    mostHeld = Math.max(mostHeld, ++held);
    await Promise.all([leaseRenewed.promise, sleep(6000)]);
    held--;
    return answer();
  };
  const reads = Promise.all(Array.from({ length: 257 }, read));
  await until('the reads are under way', () => held >= 50);
  assert.equal((await new Fleet(store).standing('host')).revokedGeneration, 0);
  leaseRenewed.resolve();
  assert.deepEqual([new Set(await reads), mostHeld], [new Set(['page']), 256]);
});
