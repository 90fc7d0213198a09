import { sleep } from '@temporalio/workflow';
import { maintenance } from '../shared/activity-options.js';

/** By then every process knows of the change, and visibility shows what they had started without it. */
const secondLookMs = 15_000;

/** Tells a team's open sandboxes of its first quota or webhook. Later ones start with the news. */
export async function enrolSandboxes(name: string): Promise<void> {
  await maintenance.enrolSandboxes(name);
  await sleep(secondLookMs);
  await maintenance.enrolSandboxes(name);
}
