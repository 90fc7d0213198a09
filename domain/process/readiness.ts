import { within } from '../async.js';
import { messageOf } from '../errors.js';

const checkWaitMs = 2000;

/** Gives false, or throws, while its part is not ready. */
type Check = () => boolean | Promise<boolean>;

const checks = new Map<string, Check>();

/** Adds a condition to this process's readiness, or replaces the one of that name. */
export function readyWhen(name: string, check: Check): void {
  checks.set(name, check);
}

/** For what must work at the start, but whose later outage the process rides out. */
export function readyAfter(name: string, probe: () => Promise<unknown>): void {
  readyWhen(name, async () => {
    await probe();
    readyWhen(name, () => true);
    return true;
  });
}

export async function readiness(): Promise<{ ready: boolean; checks: Record<string, string> }> {
  const answerOf = (check: Check): Promise<string> =>
    within(checkWaitMs, 'The check', Promise.resolve().then(check)).then((ok) => (ok ? 'ok' : 'not ready'), messageOf);
  const answers = await Promise.all([...checks].map(async ([name, check]) => [name, await answerOf(check)] as const));
  return { ready: answers.every(([, answer]) => answer === 'ok'), checks: Object.fromEntries(answers) };
}
