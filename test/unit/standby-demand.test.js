import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Demand } from '../../dist/host/vmm/demand.js';

function demandWithClock() {
  const clock = { ms: 0 };
  const demand = new Demand({ cpuCount: 1, memoryMb: 512 }, () => clock.ms);
  const start = (count, everyMs) => {
    for (let done = 0; done < count; done++, clock.ms += everyMs) demand.countStart();
  };
  return { clock, demand, start };
}

test('starts in turn keep two standbys, and a burst keeps its width for two minutes', () => {
  const { clock, demand, start } = demandWithClock();
  start(50, 700);
  assert.equal(demand.wanted, 2);
  start(9, 10);
  clock.ms += 1000;
  start(5, 2000);
  assert.equal(demand.wanted, 9);
  clock.ms += 120_000;
  assert.equal(demand.wanted, 2);
});

test('what is announced and never comes is forgotten in five seconds', () => {
  const { clock, demand, start } = demandWithClock();
  demand.expect(8);
  demand.expect(4);
  start(1, 0);
  assert.equal(demand.wanted, 11);
  clock.ms += 5000;
  assert.equal(demand.wanted, 2);
});

test('the children of a fork are one burst, however slowly they start', () => {
  const { demand, start } = demandWithClock();
  demand.expect(16);
  start(16, 250);
  assert.deepEqual([demand.expected, demand.wanted], [0, 16]);
});
