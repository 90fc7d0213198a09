/** A reporter for `node --test`, which by itself passes when a name pattern matches nothing, or a test is skipped. */
export default async function* requireTests(events) {
  const missing = new Set(JSON.parse(process.env.TEST_REQUIRED));
  for await (const { type, data } of events) {
    if (type !== 'test:pass' || data.details.type === 'suite') continue;
    if (data.skip === undefined && data.todo === undefined) missing.delete(data.name);
  }
  for (const name of missing) yield `This test must pass, but it failed, was skipped or does not exist: ${name}\n`;
  if (missing.size > 0) process.exitCode = 1;
}
