/** Episodes as the store has them, with no cluster. */
import { rmSync } from 'node:fs';
import { Keys } from '../../dist/domain/keys.js';
import { lightTaskSchema, requestOfLightTask, taskRequestSchema } from '../../dist/domain/rl/task.js';
import { RlCatalog } from '../../dist/storage/rl/rl-catalog.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { scratchFolder } from './processes.js';

export function scratchCatalog(t) {
  const home = scratchFolder();
  t.after(() => rmSync(home, { recursive: true }));
  return new RlCatalog(new FolderStore(home));
}

let episodeCount = 0;

/** Stores these actions, and gives the record of an episode that took them. */
export async function recordOf(rl, actions, view = {}) {
  const episodeId = `e${episodeCount++}`;
  const segments = [{ episodeId, generation: 0, from: 0, nonce: 'n' }];
  for (const [length, action] of actions.entries()) {
    await rl.steps.append({ segments, length }, { calls: [], ...action }, []);
  }
  const task = lightTaskSchema.parse({ id: 'any', instruction: 'Do it.', verify: 'true', metadata: { level: 3 } });
  const taskId = await rl.tasks.add(taskRequestSchema.parse(requestOfLightTask(task)), new Keys('s'.repeat(32)));
  const whole = { episodeId, rootId: episodeId, task: 'any', taskId, nextIndex: actions.length, ...view };
  return { view: whole, segments, agent: { name: 'agent' } };
}

export const tool = (name) => ({ type: 'function', function: { name } });
const result = (id, content) => ({ role: 'tool', tool_call_id: id, content });

/** An agent in the guest that calls two tools, has its third reply dropped, sums its history up, and is cut off. */
export const agentActions = [
  {
    conversation: {
      shared: 0,
      added: [
        { role: 'system', content: 'Be brief.' },
        { role: 'user', content: [{ type: 'text', text: 'See ' }, { type: 'image_url' }] },
      ],
    },
    calls: [
      { id: 'a', name: 'read', arguments: '{"path":"f"}' },
      { id: 'b', name: 'edit', arguments: '[' },
    ],
    tools: [tool('read'), tool('edit')],
    sampling: { temperature: 1 },
    finishReason: 'tool_calls',
    weightsVersion: '7',
    entropy: 0.5,
    extra: { mine: true },
    promptTokenIds: [1],
    completionTokenIds: [2],
    logprobs: [-1],
  },
  {
    conversation: { shared: 3, added: [result('b', 'bad'), result('a', 'text')] },
    calls: [{ id: 'a', name: 'read', arguments: '{}' }],
    tools: [tool('read'), tool('edit')],
  },
  { conversation: { shared: 6, added: [result('a', 'more'), { role: 'user', content: 'Go on.' }] }, message: 'Oops.' },
  {
    conversation: {
      shared: 1,
      added: [
        { role: 'assistant', content: null, tool_calls: [{ id: 'c', function: { name: 'read', arguments: '{}' } }, 7] },
        result('c', 'summary'),
        result('gone', 'stray'),
      ],
    },
    tools: [],
    message: 'Half a',
    finishReason: 'length',
    unrunCalls: [{ id: 'd', name: 'read', arguments: '{"pa' }],
  },
];
