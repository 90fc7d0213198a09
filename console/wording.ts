/** How numbers, times and guests' text read on the page. */
import type { Outcome } from '../domain/rl/episode.js';
import { badge, h } from './dom.js';

export const rounded = (value: number | null | undefined): string =>
  typeof value === 'number' ? String(Number(value.toFixed(3))) : '–';

export const counted = (count: number, one: string, many = `${one}s`): string =>
  `${count.toLocaleString('en')} ${count === 1 ? one : many}`;

export function sizeText(bytes: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return power === 0 ? counted(bytes, 'byte') : `${(bytes / 1024 ** power).toFixed(1)} ${'KMGT'.charAt(power - 1)}iB`;
}

export function spanText(ms: number): string {
  const seconds = Math.round(Math.abs(ms) / 1000);
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${seconds} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes >= 48 * 60) return `${Math.round(minutes / 1440)} days`;
  return `${Math.floor(minutes / 60)} h${minutes % 60 > 0 ? ` ${minutes % 60} min` : ''}`;
}

function relativeText(time: string): string {
  const aheadMs = Date.parse(time) - Date.now();
  return aheadMs > 0 ? `in ${spanText(aheadMs)}` : `${spanText(aheadMs)} ago`;
}

export const dateText = (time: string): string =>
  new Date(time).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'short' });

/** As its id ends. A form such as 3.1 would pass for a reward. */
export const memberName = (group: number, member = 0): string => `g${group}m${member}`;

export const when = (time: string) =>
  h('time', { datetime: time, title: new Date(time).toLocaleString() }, relativeText(time));

export function advanceTimes(): void {
  for (const element of document.querySelectorAll('time')) {
    const text = relativeText(element.dateTime);
    if (element.textContent !== text) element.textContent = text;
  }
}

/* eslint-disable no-control-regex -- these are what is taken out */
const escapeCodes = /\x1b\[[0-?]{0,64}[ -/]{0,4}[@-~]|\x1b\][^\x07\x1b]{0,2048}(\x07|\x1b\\)|\x1b[()][0-9A-Z]/g;
const invisible = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
/* eslint-enable no-control-regex */

/** Colour codes go, and any other character that would hide or reorder text shows. */
export const readable = (text: string): string =>
  text.replace(escapeCodes, '').replace(/\r\n?/g, '\n').replace(invisible, '\ufffd').trimEnd();

export const printed = (text: string, kind = 'output') => h('pre', { class: kind }, readable(text));

export const outcomeLabels: Readonly<Record<Outcome, string>> = {
  completed: 'completed',
  truncated: 'truncated',
  agent_timeout: 'agent timeout',
  agent_error: 'agent error',
  verifier_error: 'verifier error',
  infrastructure_error: 'infrastructure error',
};

export function rewardTone(reward: number | null): 'good' | 'bad' | 'warn' {
  if (reward === null) return 'warn';
  return reward >= 1 ? 'good' : 'bad';
}

export const rewardBadge = (reward: number | null) =>
  badge(reward === null ? 'none' : rounded(reward), rewardTone(reward));

const stateTones: Readonly<Record<string, Parameters<typeof badge>[1]>> = {
  running: 'busy',
  ready: 'good',
  completed: 'good',
  failed: 'bad',
  lost: 'bad',
  silent: 'warn',
  draining: 'warn',
};

export const stateBadge = (state: string) => badge(state, stateTones[state] ?? 'plain');
