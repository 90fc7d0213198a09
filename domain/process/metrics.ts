/** What a process counts. docs/observability.md lists it. No label holds an id or a user's text, so series are bounded. */
import { Counter, Gauge, Histogram } from 'prom-client';
import { startInnerSpan } from './traces.js';

const buckets = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300];

const histogram = <Label extends string>(name: string, help: string, ...labelNames: Label[]) =>
  new Histogram({ name: `coppice_${name}`, help, labelNames, buckets });

export const counter = <Label extends string>(name: string, help: string, ...labelNames: Label[]) =>
  new Counter({ name: `coppice_${name}`, help, labelNames });

export const gauge = <Label extends string>(name: string, help: string, ...labelNames: Label[]) =>
  new Gauge({ name: `coppice_${name}`, help, labelNames });

export const apiSeconds = histogram('api_seconds', 'Control calls, as their callers see them', 'operation', 'status');
export const activitySeconds = histogram('activity_seconds', 'Attempts of activities', 'activity', 'outcome');
export const activityWaitSeconds = histogram('activity_wait_seconds', "Time on Temporal's queue", 'activity');
export const proxiedRequests = counter('proxied_requests_total', 'Requests passed on to sandboxes', 'kind');
export const snapshotLookups = counter('snapshot_lookups_total', 'Whether a start found its snapshot here', 'result');
export const standbyLookups = counter('standby_lookups_total', 'Whether a start found a standby VMM', 'result');
export const storeBytes = counter('store_bytes_total', "Snapshots' data moved to and from the store", 'direction');
export const volumeFetchedBytes = counter('volume_fetched_bytes_total', "Volumes' data that a host has fetched");
export const storeRequests = counter('store_requests_total', 'Requests to the object store', 'operation', 'area');
export const retries = counter('retries_total', 'Failures of work that will be tried again', 'work', 'cause');
export const unreadableRecords = counter('unreadable_records_total', 'Reads of a damaged or newer record', 'kind');

const stageSeconds = histogram('stage_seconds', "Stages of a host's work that succeeded", 'stage');

type Stage =
  'freeze' | 'copy' | 'capture' | 'standstill' | 'network' | 'restore' | 'wake' | 'command' | 'upload' | 'fetch';

/** Returns the way to say that the stage is over. */
export function stageTimer(stage: Stage): (outcome?: 'failed') => void {
  const endTimer = stageSeconds.startTimer({ stage });
  const endSpan = startInnerSpan(stage);
  return (outcome) => {
    if (outcome !== 'failed') endTimer();
    endSpan(outcome === 'failed');
  };
}

export async function timed<Value>(stage: Stage, work: Promise<Value>): Promise<Value> {
  const end = stageTimer(stage);
  try {
    const value = await work;
    end();
    return value;
  } catch (error) {
    end('failed');
    throw error;
  }
}
