/** Tells from a verifier's output that it never got as far as its tests. In doubt, it says nothing. */

const maxLineLength = 300;
/** A script may get over an install that failed, so that counts only if little follows it. */
const lastLines = 20;

/** That tests ran, or that the code under test kept them from it, which is a fair 0. */
const signsOfTests = [
  /^(=+ )?\d+ (passed|failed|errors?)\b.* in [\d.]+ ?s/, // pytest
  /^(PASSED|FAILED) \S+::/,
  /^Ran [1-9]\d* tests? in /, // unittest
  /^--- (PASS|FAIL): |^FAIL\s+\S+\s+(\[build failed\]|[\d.]+s)/, // go
  /^Tests:? +\d+ (passed|failed)|^\d+ (passing|failing)\b/, // jest, vitest, mocha
  /^test result: |Tests run: [1-9]|^\d+ examples?, \d+ failures?/, // cargo, JUnit, RSpec
  /^(not )?ok \d+\b/, // TAP
];

const runners = 'uvx?|pytest|py\\.test|tox|go|gotestsum|cargo|npm|npx|yarn|pnpm|jest|mvn|gradle|bats|rspec';

const missingRunner = [
  new RegExp(`(^|[ /])(${runners}): (command )?not found$`),
  /: No module named '?pytest'?$/,
  /^error: Failed to spawn: `pytest`/,
];

const noTests = [/^(=+ )?no tests ran in /, /^Ran 0 tests in /, /^No tests found, exiting/];

const failedInstall = [
  /^ERROR: (No matching distribution found|Could not install packages)/, // pip
  /^(error:|×) (Failed to (fetch|download)|No solution found|Request failed after)/, // uv
  /^E: (Unable to (locate package|fetch some archives)|Could not get lock)/, // apt
  /^npm (ERR!|error) (network|code (ENOTFOUND|EAI_AGAIN|ETIMEDOUT))/,
  /: Get "https:\/\/\S+\/@v\/\S+": /, // Go's module proxy
];

const firstMatch = (lines: readonly string[], signs: readonly RegExp[]): string | undefined =>
  lines.find((line) => signs.some((sign) => sign.test(line)));

export function whyTestsDidNotRun(output: string): string | undefined {
  const lines = output
    // eslint-disable-next-line no-control-regex -- colours
    .replace(/\x1b\[[\d;]{0,20}m/g, '')
    .split(/[\r\n]+/)
    .map((line) => line.trim().slice(0, maxLineLength))
    .filter(Boolean);
  if (firstMatch(lines, signsOfTests) !== undefined) return undefined;
  const line = firstMatch(lines.slice(-lastLines), failedInstall) ?? firstMatch(lines, [...missingRunner, ...noTests]);
  return line && `The verifier seems not to have run its tests: ${line}`;
}
