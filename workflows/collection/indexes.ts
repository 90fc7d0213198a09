/** Fills in what a release without indexes leaves out: the index keys of records, and the search attributes of sandboxes. */
import { sleep } from '@temporalio/workflow';
import type { Filling } from '../../activities/maintenance.js';
import { maintenance } from '../shared/activity-options.js';
import { ignoreUnlessCancelled } from '../shared/failures.js';

/** In minutes. While an upgrade lasts, old processes go on writing. Afterwards the hourly collection looks. */
const gaps = [1, 2, 4, 8, 16, 32];

/** A failure is left to the next time. */
export async function fillOnce(): Promise<void> {
  await maintenance.indexSandboxes().catch(ignoreUnlessCancelled);
  let filling: Filling | null = null;
  do filling = (await maintenance.fillIndexes(filling).catch(ignoreUnlessCancelled)) ?? null;
  while (filling);
}

/** Each control worker starts it. */
export async function fillIndexes(): Promise<void> {
  await fillOnce();
  for (const minutes of gaps) {
    await sleep(minutes * 60_000);
    await fillOnce();
  }
}
