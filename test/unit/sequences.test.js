/** From stored turns to sequences and to ATIF. */
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { SequenceReader } from '../../dist/api/rl/sequences.js';
import { actionOf, Tokens } from '../../dist/domain/rl/actions.js';
import { toAtif } from '../../dist/domain/rl/atif.js';
import { mergeTurns, sequenceLimits } from '../../dist/domain/rl/sequences.js';
import { agentActions, recordOf, scratchCatalog, tool } from '../support/chat-stories.js';
import { fc } from '../support/property.js';

/** So few different ids that prompts often agree by chance. */
const ids = fc.array(fc.nat(2), { maxLength: 4 });
const moves = fc.array(fc.record({ dropped: fc.constantFrom(0, 0, 0, 1, 3, 99), added: ids, said: ids }), {
  maxLength: 8,
});

function callsOf(made) {
  let last = [];
  return made.map(({ dropped, added, said }, step) => {
    const prompt = [...last.slice(0, Math.max(0, last.length - dropped)), ...added];
    const isExtension = last.every((id, at) => id === prompt[at]);
    last = [...prompt, ...said];
    return { prompt, said, logprobs: said.map((_, at) => -1 - step - at / 8), isExtension };
  });
}

function turnsOf(calls) {
  const tokens = new Tokens();
  return calls.map(({ prompt, said, logprobs }) => {
    const turn = { prompt: tokens.shorten(prompt), completionTokenIds: said, logprobs };
    tokens.advance(turn);
    return turn;
  });
}

test('each sampled token gets a loss once, after exactly its prompt, in as few sequences as can be', () => {
  fc.assert(
    fc.property(moves, fc.nat(8), fc.constantFrom('keep', 'mask'), (made, inheritedSteps, inherited) => {
      const calls = callsOf(made);
      const merge = (maxTokens) => mergeTurns(turnsOf(calls), { inheritedSteps, inherited, maxTokens });
      const parts = merge(Infinity);
      assert.equal(parts.length, 1 + calls.filter(({ isExtension }) => !isExtension).length);
      assert.deepEqual(
        parts.flatMap(({ turns }) => turns.map(({ step }) => step)),
        [...calls.keys()],
      );
      for (const { tokenIds, lossMask, logprobs, turns } of parts) {
        const expected = { lossMask: tokenIds.map(() => 0), logprobs: tokenIds.map(() => 0) };
        for (const { step, start, end, isInherited } of turns) {
          const { prompt, said } = calls[step];
          assert.deepEqual([tokenIds.slice(0, start), tokenIds.slice(start, end)], [prompt, said]);
          assert.equal(isInherited, step < inheritedSteps);
          expected.lossMask.fill(isInherited && inherited === 'mask' ? 0 : 1, start, end);
          expected.logprobs.splice(start, said.length, ...calls[step].logprobs);
        }
        assert.deepEqual({ lossMask, logprobs }, expected);
        assert.equal(tokenIds.length, turns.at(-1)?.end ?? 0);
      }
      const total = parts.reduce((sum, { tokenIds }) => sum + tokenIds.length, 0);
      assert.deepEqual(merge(total), parts);
      if (total > 0) assert.throws(() => merge(total - 1), /do not fit in an answer/);
    }),
    { numRuns: 500 },
  );
});

const step = { promptTokenIds: [1], completionTokenIds: [2], logprobs: [-1] };

test('lengths that disagree are refused, and named if they were stored before that', () => {
  const misaligned = { completionTokenIds: [1, 2, 3], logprobs: [-1] };
  assert.throws(() => actionOf(misaligned, 0), {
    type: 'BadRequest',
    message: /has 1 value\(s\), but completionTokenIds has 3/,
  });
  assert.throws(() => actionOf({ extra: { coppice: 1 } }, 0), /extra: may not have the key coppice/);
  assert.throws(
    () => mergeTurns([{ ...misaligned, prompt: { shared: 0, added: [] } }], {}),
    /Step 0 has 3 ids and 1 logprobs/,
  );
});

test("an episode's sequences have its reward only if all its steps were graded", async (t) => {
  const rl = scratchCatalog(t);
  for (const [gradedStep, expected] of [
    [1, [0.5, 'completed']],
    [0, [null, null]],
  ]) {
    const record = await recordOf(rl, [step], { grade: { step: gradedStep, reward: 0.5, outcome: 'completed' } });
    const [{ reward, outcome, metadata }] = await new SequenceReader(rl, { read: () => record }, 'keep').ofEpisode(
      'any',
    );
    assert.deepEqual([reward, outcome, metadata], [...expected, { level: 3 }]);
  }
});

test("a rollout's pages hold whole groups, keep null rewards, and name what they leave out", async (t) => {
  const rl = scratchCatalog(t);
  const large = { ...step, promptTokenIds: Array(sequenceLimits.pageTokens).fill(1) };
  const records = {
    large: await recordOf(rl, [large]),
    small: await recordOf(rl, [step]),
    bare: await recordOf(rl, [step, { message: 'Hi.' }]),
  };
  const groups = [['large', 'small'], undefined, ['bare', 'unborn']];
  const resultOf = (group) => (episode, member) =>
    episode === 'unborn'
      ? { episode, group, member, reward: null, outcome: 'infrastructure_error', trajectory: null }
      : { episode, group, member, task: 'any', reward: 1, outcome: 'completed' };
  t.mock.method(rl.groups, 'getIfReadable', (id) => groups[id.at(-1)]?.map(resultOf(Number(id.at(-1)))));
  const rollouts = { results: () => ({ cursor: groups.length, done: true }) };
  const pageAt = async (cursor) => {
    const { sequences, ...page } = await new SequenceReader(rl, { read: (id) => records[id] }, 'keep').ofRollout(
      rollouts,
      'r',
      cursor,
    );
    return { ...page, seen: sequences.map(({ episode, reward, tokenIds }) => [episode, reward, tokenIds.length]) };
  };
  assert.deepEqual(await pageAt(0), {
    cursor: 1,
    done: false,
    seen: [
      ['large', 1, sequenceLimits.pageTokens + 1],
      ['small', 1, 2],
    ],
  });
  const { errors, ...rest } = await pageAt(1);
  assert.deepEqual(rest, { cursor: 3, done: true, seen: [['unborn', null, 0]] });
  assert.match(errors.join('\n'), /^Results 1 .* cannot be read\nEpisode bare .*Step 1 has no promptTokenIds[^\n]*$/);
});

test('tools are stored only when they change', async (t) => {
  const rl = scratchCatalog(t);
  const offered = [[], [tool('a')], [tool('a')], undefined, [tool('a')], [], [tool('a')]];
  const { turns } = await rl.storyOf(
    await recordOf(
      rl,
      offered.map((tools) => ({ tools })),
    ),
  );
  assert.deepEqual(
    turns.map(({ tools }) => tools?.length),
    [undefined, 1, undefined, undefined, undefined, 0, 1],
  );
});

test("an agent's own conversation is told once, with each result beside its call", async (t) => {
  const rl = scratchCatalog(t);
  const record = await recordOf(rl, agentActions);
  record.agent.exit = { exitCode: 3, timedOut: false, output: 'Bye.' };
  const { steps, agent, extra } = JSON.parse(JSON.stringify(toAtif(await rl.storyOf(record), 'whole')));
  const brief = ({ source, message, observation }) => [
    source,
    message,
    ...(observation?.results ?? []).map((seen) => `${seen.source_call_id}: ${seen.content}`),
  ];
  assert.deepEqual(steps.map(brief), [
    ['system', 'Be brief.'],
    ['user', 'See [image_url]'],
    ['agent', '', 'b: bad', 'a: text'],
    ['agent', '', 'a: more'],
    ['user', 'Go on.'],
    ['agent', 'Oops.'],
    ['agent', '', 'c: summary'],
    ['system', '', 'undefined: stray'],
    ['agent', 'Half a'],
  ]);
  assert.deepEqual(
    steps[2].tool_calls.map((call) => call.arguments),
    [{ path: 'f' }, { unparsed: '[' }],
  );
  assert.deepEqual(
    steps.filter((one) => one.is_copied_context),
    [steps[6]],
  );
  assert.deepEqual(
    steps.flatMap((one) => one.extra ?? []),
    [
      {
        mine: true,
        coppice: { finish_reason: 'tool_calls', sampling: { temperature: 1 }, weights_version: '7', entropy: 0.5 },
      },
      {
        coppice: {
          finish_reason: 'length',
          tools: [],
          unrun_calls: agentActions[3].unrunCalls,
          rewritten_history: { kept_messages: 1, dropped_messages: 8 },
        },
      },
    ],
  );
  assert.deepEqual(
    [agent.tool_definitions, extra.metadata, extra.agent_exit.exit_code],
    [agentActions[0].tools, { level: 3 }, 3],
  );
});
