import { shortMessage } from './excerpts.js';
import type { VerifierResult } from './messages.js';

export const noReward = (error: string): VerifierResult => ({
  reward: null,
  rewards: null,
  error: shortMessage(error),
});

export function resultOfRewards(rewards: Record<string, number>): VerifierResult {
  const values = Object.values(rewards);
  const reward = rewards.reward ?? (values.length === 1 ? values[0] : undefined);
  return {
    reward: reward ?? null,
    rewards,
    error: reward === undefined ? 'reward.json has no key named reward' : null,
  };
}

function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

export function readReward(name: 'reward.json' | 'reward.txt', content: string): VerifierResult {
  const text = content.trim();
  const wrong = (what: string): VerifierResult =>
    noReward(`${name} ${text ? `is not ${what}: ${text.slice(0, 200)}` : 'is empty'}`);
  if (name === 'reward.txt') {
    // Python's float(), with which Harbor reads it, allows an underscore between two digits.
    const plain = text.replace(/(?<=\d)_(?=\d)/g, '');
    const isNumber = /^[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?$/i.test(plain) && Number.isFinite(Number(plain));
    return isNumber ? resultOfRewards({ reward: Number(plain) }) : wrong('a finite number');
  }
  const map = parseJson(text);
  const entries = typeof map === 'object' && map !== null && !Array.isArray(map) ? Object.entries(map) : [];
  // Harbor takes true and false as numbers, as Python does.
  const numbers = entries.map(
    ([key, value]) => [key, typeof value === 'boolean' ? Number(value) : value] as [string, number],
  );
  const isValid = numbers.length > 0 && numbers.every(([, value]) => Number.isFinite(value));
  return isValid ? resultOfRewards(Object.fromEntries(numbers)) : wrong('a map of names to finite numbers');
}
