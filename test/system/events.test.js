/** Lifecycle events and webhooks, on a real control plane whose hosts are stand-ins. */
import assert from 'node:assert/strict';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { text } from 'node:stream/consumers';
import { after, before, describe, test } from 'node:test';
import { eventKinds, eventTypeOf } from '../../dist/domain/sandbox/events.js';
import { StandInFleet } from '../support/stand-in-fleet.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';

const kindOf = ({ type }) => type.split('.').at(-1);

describe('lifecycle events', { skip: !findSeaweed() && withoutSeaweed }, () => {
  const deliveries = [];
  let refusalsLeft = 0;
  const receivers = [0, 1].map(() =>
    createServer(async (request, response) => {
      const status = refusalsLeft-- > 0 ? 500 : 200;
      const body = await text(request);
      deliveries.push({ status, path: request.url, headers: request.headers, body, event: JSON.parse(body) });
      response.writeHead(status).end();
    }),
  );
  const urlAt = (at, path) => `http://127.0.0.1:${receivers[at].address().port}${path}`;
  const addWebhook = (team, url, events = eventKinds.map(eventTypeOf)) =>
    team.call('POST', '/events/webhooks', { name: 'hook', url, enabled: true, events, signatureSecret: 'hush-hush' });
  const takenAt = (path) => deliveries.filter((each) => each.path === path && each.status === 200);
  const create = (team, body) =>
    until(
      'a create succeeds',
      async () => (await team.request('POST', '/v2/sandboxes', { templateID: 'base', ...body })).body.sandboxID,
    );
  let plane;

  before(async () => {
    await Promise.all(receivers.map((server) => once(server.listen(0, '127.0.0.1'), 'listening')));
    plane = await StandInFleet.start('127.0.0.1', {
      COPPICE_WEBHOOK_ALLOW: `127.0.0.1:${receivers[0].address().port}`,
    });
    await plane.addHost('a', { room: 50 });
  });
  after(() => Promise.all([plane?.destroy(), ...receivers.map((server) => server.close())]));

  test("a sandbox's life is listed in order, and each event is delivered signed, after refusals too", async () => {
    const team = await plane.addTeam('hooked');
    const webhook = await addWebhook(team, urlAt(0, '/all'));
    await addWebhook(await plane.addTeam('other'), urlAt(0, '/other'));
    refusalsLeft = 2;
    const id = await create(team, { metadata: { run: '7' } });
    const path = `/sandboxes/${id}`;
    await team.call('POST', `${path}/timeout`, { timeout: 600 });
    await team.call('POST', `${path}/pause?wait=held`);
    await team.call('POST', `${path}/resume`);
    await team.call('POST', `${path}/snapshots?wait=held`);
    await team.call('DELETE', path);

    const events = await team.call('GET', `/events${path}?orderAsc=true`);
    assert.deepEqual(events.map(kindOf), ['created', 'updated', 'paused', 'resumed', 'checkpointed', 'killed']);
    assert.deepEqual(
      [events[5].eventData.kill_reason, events[5].eventData.sandbox_metadata],
      ['request', { run: '7' }],
    );
    assert.deepEqual((await team.call('GET', `/events${path}?offset=1&limit=2`)).map(kindOf), [
      'checkpointed',
      'resumed',
    ]);
    await until('all are delivered', () => takenAt('/all').length === 6);
    assert.deepEqual(
      takenAt('/all')
        .map(({ event }) => event.id)
        .sort(),
      events.map((event) => event.id).sort(),
    );
    for (const { headers, body, event } of deliveries) {
      const signature = createHash('sha256').update(`hush-hush${body}`).digest('base64').replaceAll('=', '');
      assert.deepEqual(
        [headers['e2b-signature'], headers['e2b-webhook-id'], event.sandbox_id],
        [signature, webhook.id, id],
      );
    }
    assert.equal(new Set(deliveries.map(({ headers }) => headers['e2b-delivery-id'])).size, 8);
    assert.ok(!JSON.stringify([webhook, await plane.catalog.teams.getFresh('hooked')]).includes('hush-hush'));
  });

  test('a webhook hears of sandboxes that were there before it, only of its kinds, and nothing once it is off', async () => {
    const team = await plane.addTeam('late');
    const id = await create(team);
    await until('it is listed', async () => (await team.call('GET', '/coppice/v1/team')).usage.running === 1);
    const webhook = await addWebhook(team, urlAt(0, '/late'), [eventTypeOf('killed')]);
    await until(
      'the sandbox knows',
      async () => (await plane.temporal.workflow.getHandle(`sandbox-${id}`).describe()).memo.status.enrolment,
    );
    await team.call('POST', `/sandboxes/${id}/timeout`, { timeout: 1 });
    await until('its end is delivered', () => takenAt('/late').length > 0);
    await team.call('PATCH', `/events/webhooks/${webhook.id}`, { enabled: false });
    const unheard = await create(team);
    await team.call('DELETE', `/sandboxes/${unheard}`);
    await plane.temporal.workflow.getHandle(`event-${unheard}-2`).result();
    assert.deepEqual(
      takenAt('/late').map(({ event }) => [event.sandbox_id, event.event_data.kill_reason]),
      [[id, 'timeout']],
    );
  });

  test('a private address that the operator has not allowed gets nothing, and the failure says why', async () => {
    const team = await plane.addTeam('prying');
    await addWebhook(team, urlAt(1, '/private'));
    const delivery = plane.temporal.workflow.getHandle(`event-${await create(team)}-1`);
    await until('it has begun', () => delivery.describe());
    await assert.rejects(delivery.result(), ({ cause }) => /COPPICE_WEBHOOK_ALLOW/.test(cause.message));
    assert.deepEqual(takenAt('/private'), []);
  });

  test("the team's feed is its sandboxes' events merged, in pages and in either order", async () => {
    const team = await plane.addTeam('busy');
    const ids = [];
    for (let count = 0; count < 9; count++) ids.push(await create(team));
    const expected = ids.map((id) => `${id} created`);
    for (const id of [ids[0], ids[7], ids[3]]) {
      await team.call('DELETE', `/sandboxes/${id}`);
      expected.push(`${id} killed`);
    }
    const page = async (query) =>
      (await team.call('GET', `/events/sandboxes?${query}`)).map((event) => `${event.sandboxId} ${kindOf(event)}`);
    await until('all show', async () => (await page('limit=100')).length === 12);
    for (const offset of [0, 2, 5, 11]) {
      assert.deepEqual(await page(`limit=2&offset=${offset}&orderAsc=true`), expected.slice(offset, offset + 2));
      assert.deepEqual(await page(`limit=2&offset=${offset}`), expected.toReversed().slice(offset, offset + 2));
    }
  });
});
