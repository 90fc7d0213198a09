import { Coppice } from '../../dist/client/index.js';

export const rlClient = (cluster, patienceMs) =>
  new Coppice({ url: cluster.url, apiKey: cluster.options.apiKey, patienceMs });

export async function allResults(rollout) {
  const results = [];
  for await (const group of rollout.groups()) results.push(...group);
  return results.sort((a, b) => a.group - b.group || a.member - b.member);
}

export const byTask = (results, pick) => Object.fromEntries(results.map((result) => [result.task, pick(result)]));
