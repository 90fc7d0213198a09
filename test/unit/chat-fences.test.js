/** The `chat` policy for a model without tools. */
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { fencedCalls } from '../../dist/activities/rl/chat-fences.js';
import { chatEpisode } from '../support/chat-episode.js';
import { completion } from '../support/chat-server.js';

const block = (text, language = 'bash', fence = '```') => `${fence}${language}\n${text}\n${fence}`;

test('one block is a command, none is the last word, and anything else is answered with its fault', () => {
  const rows = [
    [`Let me look.\n${block('ls\n\npwd')}\nThen more.`, 'ls\n\npwd'],
    [`\ufeff${block('ls\npwd', 'Shell')}\n`.replaceAll('\n', '\r\n'), 'ls\npwd'],
    [block('ls', ''), 'ls'],
    ['1. Run:\n   ```sh\n   cat <<E\n    a\n   E\n   ```', 'cat <<E\n a\nE'],
    [block(`cat <<'E'\n${block('a')}\nE`, 'bash', '````'), `cat <<'E'\n${block('a')}\nE`],
    [`${block('rm x')}\nNo.\n</think>\n${block('ls')}`, 'ls'],
    [block('echo "</think>"'), 'echo "</think>"'],
    [`<think>\n${block('rm x')}\n</think>\n${block('ls')}`, 'ls'],
    [`${block('print(1)', 'python')}\n${block('ls')}`, 'ls'],
    [`Done:\n${block('print(1)', 'python')}`, undefined],
    ['Done, with `ls`.', undefined],
    [`${block('ls')}\n${block('pwd')}`, /has 2 blocks\. Nothing was run/],
    ['```bash\nrm -r /tmp/', /not closed/],
    ['Run ```bash ls```', /line of its own/],
    [block('\0'), /no NUL/],
  ];
  for (const [text, expected] of rows) {
    const [call] = fencedCalls(text, 0);
    if (expected instanceof RegExp) assert.match(call.command ?? call.fault, expected);
    else assert.equal(call && (call.command ?? call.fault), expected, text);
  }
});

test('no tools are sent, replies go back as they came, and outputs come from the user', async (t) => {
  const replies = [block('ls'), block(''), '```bash\nls'];
  const moves = [
    ...replies.map((content) => completion({ content })),
    completion({ content: block('ls') }, { finish_reason: 'length' }),
  ];
  const { takeTurn, requests, turns } = await chatEpisode(t, () => moves.shift(), { commands: 'fenced' });
  while (moves.length > 1) await takeTurn();
  const { ending, action } = await takeTurn();
  assert.deepEqual([ending, action.calls, action.message], ['truncated', [], block('ls')]);
  const {
    tools,
    messages: [system, , ...rest],
  } = requests.at(-1);
  assert.equal(tools, undefined);
  assert.match(system.content, /exactly one block/);
  const outputs = ['ls', '(no output)', turns[2].calls[0].fault];
  assert.deepEqual(
    rest,
    replies.flatMap((content, at) => [
      { role: 'assistant', content },
      { role: 'user', content: outputs[at] },
    ]),
  );
});
