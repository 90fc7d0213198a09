import { sleep, timeScale } from '../support/wait.js';

const recordPrefixes = ['hosts/reports/', 'hosts/reliances/', 'hosts/verdicts/', 'checkpoints/', 'lineage/trees/'];
const damages = {
  'cut short': (data) => data.subarray(0, data.length / 2),
  empty: () => Buffer.alloc(0),
  'of another shape': () => Buffer.from('{"format":1,"value":[null]}'),
  newer: (data) => Buffer.from(JSON.stringify({ ...JSON.parse(data), format: 2 })),
};
const leaseFactors = [0.75, 1, 2, 4];

/** Each fault heals before it returns. The first number is its weight. */
export function faultsOf(fleet, random, leaseMs, log) {
  const pick = (items) => items[Math.floor(random() * items.length)];
  const lasting = async (leases, begin, end) => {
    await begin();
    await sleep(random() * leases * leaseMs);
    await end();
  };
  const kill = (name) => () =>
    lasting(
      0.3,
      () => fleet.children[name].kill(),
      () => fleet.start(name),
    );
  const onMachine = (fault) => () => fault(pick(fleet.machines));
  const killOnMachine = (role) => onMachine(async (machine) => machine.signal(await machine.pidOf(role)));
  const killVmm = async () => {
    const vmsOn = async (machine) => (await machine.vms()).map(({ pid }) => ({ machine, pid }));
    const vm = pick((await Promise.all(fleet.machines.map(vmsOn))).flat());
    await vm?.machine.signal(vm.pid);
  };
  const s3 = (mode) => () =>
    lasting(
      1,
      () => (fleet.s3.mode = mode),
      () => (fleet.s3.mode = 'up'),
    );
  const lose = (wipe) =>
    onMachine((machine) =>
      lasting(
        3,
        () => machine.powerOff({ wipe }),
        () => machine.start(),
      ),
    );
  const partition = (machine) =>
    lasting(
      4,
      () => machine.setConnected(false),
      () => machine.setConnected(true),
    );
  const anotherLease = () => {
    const seconds = Math.ceil((pick(leaseFactors) * leaseMs) / 1000 / timeScale);
    log(`a lease of ${seconds} s`);
    return { COPPICE_LEASE_SECONDS: String(seconds) };
  };
  const restartHost = onMachine(async (machine) => {
    await machine.restartWith(anotherLease());
    // Only a takeover shows whose lease counts.
    if (random() < 0.5) await partition(machine);
  });
  const restartControl = () => {
    Object.assign(fleet.settings, anotherLease());
    return kill(pick(['worker', 'worker', 'api', 'replica']))();
  };
  /** Healed as an operator would, from a backup, unless the product has written or deleted the record since. */
  const damageRecord = async () => {
    const { store } = fleet.catalog;
    const lists = await Promise.all(recordPrefixes.map((prefix) => store.list(prefix)));
    const { key } = pick(pick(lists.filter(({ length }) => length > 0)));
    const damage = pick(Object.keys(damages));
    const sound = await store.get(key);
    const damaged = sound && damages[damage](sound.data);
    if (!sound || !(await store.putIf(key, damaged, sound.version))) return;
    log(`${key} is ${damage}`);
    await sleep(random() * 3 * leaseMs);
    const now = await store.get(key);
    if (now?.data.equals(damaged)) await store.putIf(key, sound.data, now.version);
  };
  return {
    'kill an API': [2, () => kill(pick(['api', 'replica']))()],
    'kill the control worker': [2, kill('worker')],
    'kill Temporal': [2, kill('temporal')],
    'kill a host worker': [3, killOnMachine('host')],
    'kill a storage daemon': [2, killOnMachine('storage')],
    'kill a VMM': [4, killVmm],
    'reboot a host': [1, lose(false)],
    'lose a host and its disk': [1, lose(true)],
    'partition a host': [1, onMachine(partition)],
    'fill a disk': [
      2,
      onMachine((machine) =>
        lasting(
          1,
          () => machine.setDiskFull(true),
          () => machine.setDiskFull(false),
        ),
      ),
    ],
    'S3 is down': [1, s3('down')],
    'S3 gives errors': [2, s3('flaky')],
    'S3 is slow': [1, s3('slow')],
    'restart a host with another lease': [3, restartHost],
    'restart the control plane with another lease': [1, restartControl],
    'damage a record': [4, damageRecord],
  };
}
