import { existsSync, mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { historyToJSON } from '@temporalio/common/lib/proto-utils';
import { sha256 } from '../../dist/domain/keys.js';

const maxEvents = 3000;
const maxBytes = 2 << 20;

const featureOf = (event) =>
  event.workflowExecutionUpdateAcceptedEventAttributes?.acceptedRequest.input.name ??
  event.workflowExecutionSignaledEventAttributes?.signalName.replace(/^(interrupt)-.*/, '$1') ??
  event.activityTaskScheduledEventAttributes?.activityType.name ??
  event.eventType;

/** With RECORD_HISTORIES set, saves one history for each combination of things that a workflow did. */
export async function recordHistories(cluster) {
  const folder = process.env.RECORD_HISTORIES;
  if (!folder) return;
  mkdirSync(folder, { recursive: true });
  await cluster.withTemporal(async (temporal) => {
    for await (const { workflowId, runId, type } of temporal.workflow.list()) {
      const handle = temporal.workflow.getHandle(workflowId, runId);
      if ((await handle.describe()).historySize > maxBytes) continue;
      const history = await handle.fetchHistory();
      const features = [...new Set(history.events.map(featureOf))].sort();
      const path = join(folder, `${type}-${sha256(features.join()).slice(0, 8)}.json.gz`);
      if (existsSync(path) || history.events.length > maxEvents) continue;
      // Identities name the machine that ran the test.
      const text = historyToJSON(history).replace(/"\d+@[\w.-]+/g, '"worker');
      const scrubbed = JSON.parse(text, (key, value) => (key === 'stackTrace' ? '' : value));
      writeFileSync(path, gzipSync(JSON.stringify({ workflowId, features, history: scrubbed }), { level: 9 }));
    }
  });
}
