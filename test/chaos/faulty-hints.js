/** Every process of a chaos run loads this first. Only an API is changed. */
import { setTimeout as sleep } from 'node:timers/promises';

if (process.argv[2] === 'api') {
  const { HostClient } = await import('../../dist/api/host-client.js');
  const { seededRandom } = await import('../support/property.js');
  const random = seededRandom(Number(new URL(import.meta.url).searchParams.get('seed')));
  // Mostly while the activity arrives or runs, and sometimes when the sandbox has long moved on.
  const lateMs = () => 20_000 * random() ** 4;
  const delaysByFate = {
    prompt: () => [0],
    lost: () => [],
    late: () => [lateMs()],
    repeated: () => [0, 0, lateMs(), lateMs()],
  };
  const { tell } = HostClient.prototype;
  HostClient.prototype.tell = async function (...message) {
    const fates = Object.keys(delaysByFate);
    const fate = fates[Math.floor(random() * fates.length)];
    console.error(JSON.stringify({ hint: fate }));
    await Promise.all(delaysByFate[fate]().map((ms) => sleep(ms).then(() => tell.apply(this, message))));
  };
}
