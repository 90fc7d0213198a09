/** Refusals in the servers' own words. vLLM's and SGLang's are from the named releases, and most others from public reports. */
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { chatEpisode } from '../support/chat-episode.js';
import { bashCall, completion } from '../support/chat-server.js';

const flat = (message) => ({ status: 400, body: { object: 'error', message, type: 'BadRequestError', code: 400 } });
const nested = (message, status = 400, fields = {}) => ({
  status,
  body: { error: { message, code: status, ...fields } },
});
const tgi = (message) => ({
  status: 422,
  body: { error: `Input validation error: ${message}`, error_type: 'validation' },
});
const withStatus200 = (move) => ({ ...move, status: 200 });
const noReward = (message) => ({ type: 'PolicyFailed', message });
const later = { type: 'Unavailable' };
const afterPatience = { failingForMs: 1e6 };
/** Answers the first turn, and leaves the rest to `script`. */
const afterOneTurn = (script) => (asked) => (asked.body.messages.length === 2 ? 'ls' : script(asked));

async function secondTurn(t, script, settings, circumstances) {
  const episode = await chatEpisode(t, afterOneTurn(script), settings);
  await episode.takeTurn();
  return { ...(await episode.takeTurn(circumstances)), requests: episode.requests.slice(1) };
}

const promptTooLong = {
  'vLLM 0.8.5': flat(
    "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens in the messages, Please reduce the length of the messages.",
  ),
  'vLLM 0.11.0': nested(
    "This model's maximum context length is 4096 tokens. However, your request has 5000 input tokens. Please reduce the length of the input messages.",
  ),
  'vLLM 0.16.0': nested(
    "You passed 4097 input tokens and requested 0 output tokens. However, the model's context length is only 4096 tokens, resulting in a maximum input length of 4096 tokens. Please reduce the length of the input prompt. (parameter=input_tokens, value=4097)",
  ),
  'vLLM 0.36.0': nested(
    "This model's maximum context length is 4096 tokens. However, your prompt contains at least 4097 input tokens, which exceeds this limit even without any output tokens. Please reduce the length of the input prompt. (parameter=input_tokens, value=4097)",
  ),
  'vLLM 0.36.0, its engine': nested(
    'The decoder prompt (length 4096) plus the number of requested output tokens (at least 1) is longer than the maximum model length of 4096. Make sure that `max_model_len` is no smaller than the number of text tokens (prompt + requested output tokens).',
  ),
  'SGLang 0.4.6': flat("The input (5000 tokens) is longer than the model's context length (4096 tokens)."),
  'SGLang 0.4.6, its scheduler': flat(
    'Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens). Use a shorter input or enable --allow-auto-truncate.',
  ),
  'SGLang 1.0.1': flat(
    "Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens). This model's maximum context length is 4090 tokens on this server. Use a shorter input or enable --allow-auto-truncate.",
  ),
  'llama.cpp b9222': nested(
    'request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it',
    400,
    { type: 'exceed_context_size_error' },
  ),
  'llama.cpp, while generating': nested('context shift is disabled', 500, { type: 'server_error' }),
  OpenAI: nested(
    "This model's maximum context length is 8192 tokens. However, your messages resulted in 8545 tokens. Please reduce the length of the messages.",
    400,
    { code: 'context_length_exceeded' },
  ),
  Anthropic: nested('prompt is too long: 213462 tokens > 200000 maximum'),
  Gemini: {
    status: 400,
    body: [nested('The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).').body],
  },
  Mistral: flat(
    'Prompt contains 140000 tokens and 0 draft tokens, too large for model with 131072 maximum context length',
  ),
  xAI: nested("This model's maximum prompt length is 131072 but the request contains 537812 tokens"),
  TGI: tgi('`inputs` must have less than 2048 tokens. Given: 2233'),
};

for (const [server, refusal] of Object.entries(promptTooLong)) {
  test(`${server}: a full context truncates the episode, under any status, unless the model never acted`, async (t) => {
    for (const status of [refusal.status, 200, 500]) {
      const { ending, requests } = await secondTurn(t, () => ({ ...refusal, status }));
      assert.deepEqual([ending, requests.length], ['truncated', 1]);
    }
    const { takeTurn } = await chatEpisode(t, () => refusal);
    await assert.rejects(takeTurn(), noReward(/The first prompt does not fit/));
  });
}

/** Of a prompt of `p` tokens, `m` to generate and a window of `w`. Then what is asked for when 1,096 are left. */
const limitTooLarge = {
  'vLLM 0.8.5, OpenAI and DeepSeek': [
    (p, m, w) =>
      flat(
        `This model's maximum context length is ${w} tokens. However, you requested ${p + m} tokens (${p} in the messages, ${m} in the completion). Please reduce the length of the messages or completion.`,
      ),
    1095,
  ],
  'vLLM 0.11.0': [
    (p, m, w) =>
      nested(
        `'max_tokens' or 'max_completion_tokens' is too large: ${m}. This model's maximum context length is ${w} tokens and your request has ${p} input tokens (${m} > ${w} - ${p}).`,
      ),
    1095,
  ],
  'vLLM 0.16.0, which does not count the prompt': [
    (p, m, w) =>
      nested(
        `You passed ${w - m + 1} input tokens and requested ${m} output tokens. However, the model's context length is only ${w} tokens, resulting in a maximum input length of ${w - m} tokens. Please reduce the length of the input prompt. (parameter=input_tokens, value=${w - m + 1})`,
      ),
    undefined,
  ],
  'vLLM between 0.16 and 0.36, which does not either': [
    (p, m, w) =>
      nested(
        `This model's maximum context length is ${w} tokens. However, you requested ${m} output tokens and your prompt contains at least ${w - m + 1} input tokens, for a total of at least ${w + 1} tokens. Please reduce the length of the input prompt or the number of requested output tokens. (parameter=input_tokens, value=${w - m + 1})`,
      ),
    undefined,
  ],
  'SGLang 0.4.6': [
    (p, m, w) =>
      flat(
        `Requested token count exceeds the model's maximum context length of ${w} tokens. You requested a total of ${p + m} tokens: ${p} tokens from the input messages and ${m} tokens for the completion. Please reduce the number of tokens in the input messages or the completion to fit within the limit.`,
      ),
    1095,
  ],
  'SGLang 1.0.1': [
    (p, m, w) =>
      flat(
        `Requested token count exceeds the model's maximum context length. This model's maximum context length is ${w} tokens on this server. You requested a total of ${p + m} tokens: ${p} tokens from the input messages and ${m} tokens for the completion. Please reduce the number of tokens in the input messages or the completion to fit within the limit.`,
      ),
    1095,
  ],
  Anthropic: [
    (p, m, w) =>
      nested(
        `input length and \`max_tokens\` exceed context limit: ${p} + ${m} > ${w}, decrease input length or \`max_tokens\` and try again`,
      ),
    1095,
  ],
  OpenRouter: [
    (p, m, w) =>
      nested(
        `This endpoint's maximum context length is ${w} tokens. However, you requested about ${p + m} tokens (${p - 50} of text input, 50 of tool input, ${m} in the output). Please reduce the length of either one, or use the context-compression plugin to compress your prompt automatically.`,
      ),
    1095,
  ],
  TGI: [
    (p, m, w) =>
      tgi(
        `\`inputs\` tokens + \`max_new_tokens\` must be <= ${w}. Given: ${p} \`inputs\` tokens and ${m} \`max_new_tokens\``,
      ),
    1095,
  ],
};

for (const [server, [refuse, refitted]] of Object.entries(limitTooLarge)) {
  test(`${server}: max_tokens is cut to what fits late in a conversation, and gives no reward if it never fitted`, async (t) => {
    for (const name of ['max_tokens', 'max_completion_tokens']) {
      const withPrompt =
        (prompt) =>
        ({ body: { [name]: limit = 0 } }) =>
          prompt + limit >= 4096 ? refuse(prompt, limit, 4096) : 'pwd';
      const parameters = { [name]: 2000 };
      const { action, ending, requests } = await secondTurn(t, withPrompt(3000), { parameters });
      assert.deepEqual([action.calls[0].command, ending], ['pwd', undefined]);
      assert.deepEqual(
        requests.map((request) => request[name]),
        [2000, refitted],
      );
      assert.equal((await secondTurn(t, withPrompt(5000), { parameters })).ending, 'truncated');

      const { takeTurn } = await chatEpisode(t, withPrompt(100), { parameters: { [name]: 4000 } });
      await assert.rejects(takeTurn(), noReward(/The first prompt and max_tokens \(4000\) do not fit/));
    }
  });
}

test('a max_tokens beyond the model gives no reward and the cause, at any turn', async (t) => {
  const refusals = {
    'vLLM 0.11.0': limitTooLarge['vLLM 0.11.0'][0](100, 9000, 4096),
    'vLLM 0.36.0': nested(
      'max_tokens=9000 cannot be greater than max_model_len=4096. Please request fewer output tokens. (parameter=max_tokens, value=9000)',
    ),
    'SGLang 1.0.1': flat(
      'max_completion_tokens is too large: 9000.This model supports at most 4096 completion tokens.',
    ),
    OpenAI: nested(
      'max_tokens is too large: 9000. This model supports at most 4096 completion tokens, whereas you provided 9000.',
    ),
  };
  const settings = { parameters: { max_tokens: 9000 } };
  for (const refusal of Object.values(refusals)) {
    await assert.rejects((await chatEpisode(t, () => refusal, settings)).takeTurn(), noReward(/9000.*4096/));
    await assert.rejects(
      secondTurn(t, () => refusal, settings),
      noReward(/9000.*4096/),
    );
  }
});

test("llama.cpp's shared cache is waited for, and counts as a full context only if it stays full", async (t) => {
  const crowded = () => nested('Context size has been exceeded.', 500, { type: 'server_error' });
  await assert.rejects(secondTurn(t, crowded), later);
  assert.equal((await secondTurn(t, crowded, {}, afterPatience)).ending, 'truncated');
});

const unparsable = {
  'llama.cpp b9222': nested('Failed to parse input at pos 184: <tool_call>maximum context length', 500),
  'llama.cpp, later': nested('The model produced output that does not match the expected peg-native format', 500),
  'vLLM 0.26.0 with gpt-oss': nested('Unexpected token 200002 while expecting start token 200006', 500),
  'the same, with status 200': withStatus200(nested('unexpected tokens remaining in message header: Some("to=bash")')),
  'Ollama 0.32.6': nested(`error parsing tool call: raw='{"command":"ls"}]', err=invalid character ']'`, 500),
  Groq: nested("Failed to call a function. Please adjust your prompt. See 'failed_generation' for more details.", 400, {
    code: 'tool_use_failed',
  }),
  'Gemini through OpenRouter': completion(
    { content: null },
    { finish_reason: 'error', native_finish_reason: 'MALFORMED_FUNCTION_CALL' },
  ),
};

for (const [server, refusal] of Object.entries(unparsable)) {
  test(`${server}: a call that the server cannot parse is a step, and the model is told`, async (t) => {
    const moves = [refusal, 'pwd'];
    const { takeTurn, requests } = await chatEpisode(t, () => moves.shift());
    const { action, ending } = await takeTurn();
    assert.deepEqual([action.calls.length, action.calls[0].command, ending], [1, undefined, undefined]);
    await takeTurn();
    const [said, told] = requests[1].messages.slice(2);
    assert.deepEqual([said.role, said.tool_calls, told.role], ['assistant', undefined, 'user']);
    assert.match(told.content, /could not be parsed/);
  });
}

test('a filter ends the episode with a grade, unless it was the task that it refused', async (t) => {
  const azure = () =>
    nested("The response was filtered due to the prompt triggering Azure OpenAI's content management policy.", 400, {
      code: 'content_filter',
    });
  assert.equal((await secondTurn(t, azure)).ending, 'truncated');
  await assert.rejects((await chatEpisode(t, azure)).takeTurn(), noReward(/first prompt was filtered/));
  const anthropic = await chatEpisode(t, () => nested('Output blocked by content filtering policy'));
  assert.equal((await anthropic.takeTurn()).ending, 'truncated');
});

test('reasoning stays away from a server that refuses it, and is added for one that demands it', async (t) => {
  const refusals = {
    Groq: nested(
      "'messages.2' : for 'role:assistant' the following must be satisfied[('messages.2' : property 'reasoning_content' is unsupported)]",
    ),
    'DeepSeek R1': nested(
      'The reasoning_content is an intermediate result for display purposes only and will not be included in the context for inference. Please remove the reasoning_content from your message to reduce network traffic.',
    ),
    Mistral: {
      status: 422,
      body: {
        detail: [
          {
            type: 'extra_forbidden',
            loc: ['body', 'messages', 2, 'assistant', 'reasoning_content'],
            msg: 'Extra inputs are not permitted',
            input: 'Is the context length or the signature at fault?',
          },
        ],
      },
    },
  };
  const thought = completion({ reasoning_content: 'Hm.', signature: 's', tool_calls: [bashCall('ls')] });
  for (const refusal of Object.values(refusals)) {
    const script = ({ body: { messages } }) => (messages[2]?.reasoning_content ? refusal : thought);
    const { takeTurn, requests } = await chatEpisode(t, script);
    await takeTurn();
    assert.equal((await takeTurn()).ending, undefined);
    assert.deepEqual([requests.length, requests[2].messages[2].signature], [3, 's']);
  }
  const demands = [
    'Missing `reasoning_content` field in the assistant message at message index 2.',
    'The reasoning_content in the thinking mode must be passed back to the API.',
  ];
  for (const demand of demands) {
    const { action } = await secondTurn(t, ({ body }) =>
      'reasoning_content' in body.messages[2] ? 'pwd' : nested(demand),
    );
    assert.equal(action.calls[0].command, 'pwd');
  }
});

test("Mistral's rule for ids is met, whatever id the model wrote", async (t) => {
  const { action } = await secondTurn(t, ({ body: { messages } }) => {
    const { id } = messages[2].tool_calls[0];
    const isGood = /^[a-zA-Z0-9]{9}$/.test(id) && messages[3].tool_call_id === id;
    return isGood ? 'pwd' : flat(`Tool call id was ${id} but must be a-z, A-Z, 0-9, with a length of 9.`);
  });
  assert.equal(action.calls[0].command, 'pwd');
});

test("a wish that is refused is dropped, but not a parameter of the operator's", async (t) => {
  const script = ({ body }) => {
    const name = ['return_token_ids', 'logprobs'].find((name) => name in body);
    return name ? nested(`Unknown parameter: '${name}'.`) : 'ls';
  };
  const { takeTurn, requests } = await chatEpisode(t, script);
  await takeTurn();
  assert.deepEqual([requests.length, requests[2].return_meta_info], [3, true]);
  const insisting = await chatEpisode(t, script, { parameters: { logprobs: true } });
  await assert.rejects(insisting.takeTurn(), noReward(/'logprobs'/));
});

test("a refusal in unknown words is graded only if it follows from the model's last turn", async (t) => {
  for (const [status, circumstances] of [[400], [403], [413], [500, afterPatience]]) {
    const refusal = { status, body: 'No.' };
    const ofOutput = ({ outputs }) => (outputs[0] === 'ls' ? refusal : 'pwd');
    assert.equal((await secondTurn(t, ofOutput, {}, circumstances)).ending, 'truncated');
    await assert.rejects(
      secondTurn(t, () => refusal, {}, circumstances),
      noReward(/No\./),
    );
    const passing = [refusal, refusal];
    assert.equal((await secondTurn(t, () => passing.shift() ?? 'pwd', {}, circumstances)).ending, undefined);
  }
});

test('that also holds where the server takes only the plain style', async (t) => {
  const isRefused = ({ body, outputs }) => body.messages[2].tool_calls[0].id === 'call-0' || outputs[0] === 'ls';
  assert.equal((await secondTurn(t, (asked) => (isRefused(asked) ? flat('No.') : 'pwd'))).ending, 'truncated');
});

test('an overload is waited out, and a wrong key is not, whatever either says of tokens', async (t) => {
  const passing = [
    nested('Too many tokens, please wait before trying again.', 429),
    withStatus200(nested('Rate limit exceeded', 429)),
    completion({ content: '' }, { error: { code: 502, message: 'Provider returned error' } }),
    completion({ content: 'Hal' }, { finish_reason: 'insufficient_system_resource' }),
    nested('No healthy deployment for this context window', 503),
    nested('The call failed. context_window_fallbacks=None', 502),
    nested('The filter is down', 502, { type: 'content_filter_error' }),
    { status: 500, body: 'Internal Server Error' },
    { status: 200, body: '<html>' },
    { status: 200, body: { choices: [] } },
  ];
  for (const refusal of passing) {
    await assert.rejects(
      secondTurn(t, () => refusal),
      later,
    );
    await assert.rejects(
      secondTurn(t, () => refusal, {}, afterPatience),
      noReward(/for 900 s/),
    );
  }
  await assert.rejects(
    secondTurn(t, () => passing[0], {}, { ...afterPatience, attempt: 1 }),
    later,
  );
  await assert.rejects(
    secondTurn(t, () => nested('sk-secret has no such context length', 401), { apiKey: 'sk-secret' }),
    noReward(/401.*"… has no such/),
  );
});
