/**
 * Grows a fork tree with the unmodified E2B SDK, and checks that every descendant inherits a running process, its
 * memory and a file, and then goes its own way.
 *
 *   eval "$(npx coppice env)" && npx tsx examples/fork-tree.ts
 */
import assert from 'node:assert/strict';
import { Sandbox } from 'e2b';

const { E2B_API_URL: apiUrl, E2B_API_KEY: apiKey = '' } = process.env;
if (!apiUrl) throw new Error('Point the SDK at Coppice first: eval "$(npx coppice env)"');

/** Keeps a number in memory only, adds each line of its stdin to it, and prints the sum. */
const counter = 'sum=0; while read -r n; do sum=$((sum + n)); echo "$sum"; done';
/** For the sandboxes, and for each call: an emulated host can take longer than the SDK's one minute. */
const timeoutMs = 30 * 60_000;

interface Node {
  readonly sandbox: Sandbox;
  readonly timings: string[];
  sum: number;
  story: string;
}

const nodes = new Map<string, Node>();

async function timed<Value>(what: string, work: () => Promise<Value>): Promise<[Value, string]> {
  const startedAt = performance.now();
  return [await work(), `${what} ${Math.round(performance.now() - startedAt)} ms`];
}

async function add(sandbox: Sandbox, pid: number, amount: number): Promise<number> {
  let hear!: (sum: number) => void;
  const heard = new Promise<number>((resolve) => {
    hear = resolve;
  });
  const handle = await sandbox.commands.connect(pid, { timeoutMs, onStdout: (line) => void hear(Number(line)) });
  await sandbox.commands.sendStdin(pid, `${amount}\n`);
  const sum = await heard;
  await handle.disconnect();
  return sum;
}

async function check(node: Node, pid: number): Promise<void> {
  assert.equal(await add(node.sandbox, pid, 0), node.sum);
  assert.equal(await node.sandbox.files.read('story.txt'), node.story);
}

async function diverge(node: Node, pid: number, amount: number): Promise<void> {
  node.sum += amount;
  node.story += `+${amount}`;
  await add(node.sandbox, pid, amount);
  await node.sandbox.commands.run(`printf +${amount} >> story.txt`, { timeoutMs });
}

async function fork(parent: Node, count: number, pid: number, firstAmount: number): Promise<Node[]> {
  const [forks, timing] = await timed(`fork of ${count}`, () => parent.sandbox.fork({ count, timeoutMs }));
  const children = forks.map((sandbox) => {
    if (sandbox instanceof Error) throw sandbox;
    const child = { sandbox, sum: parent.sum, story: parent.story, timings: [timing] };
    nodes.set(sandbox.sandboxId, child);
    return child;
  });
  for (const [index, child] of children.entries()) {
    await check(child, pid);
    await diverge(child, pid, firstAmount * (index + 1));
  }
  return children;
}

async function printTree(rootId: string): Promise<void> {
  const response = await fetch(`${apiUrl ?? ''}/coppice/v1/sandboxes/${rootId}/tree`, {
    headers: { 'x-api-key': apiKey },
  });
  const tree = (await response.json()) as { nodes: { sandboxId: string; state: string; childIds: string[] }[] };
  assert.equal(tree.nodes.length, nodes.size);
  const print = (id: string, branch: string, indent: string): void => {
    const node = nodes.get(id);
    const listed = tree.nodes.find(({ sandboxId }) => sandboxId === id);
    assert.ok(node && listed);
    console.log(
      `${branch}${id}  ${listed.state}  counter ${node.sum}  file "${node.story}"  (${node.timings.join(', ')})`,
    );
    for (const childId of listed.childIds) {
      const isLast = childId === listed.childIds.at(-1);
      print(childId, indent + (isLast ? '└─ ' : '├─ '), indent + (isLast ? '   ' : '│  '));
    }
  };
  print(rootId, '', '');
}

const [sandbox, created] = await timed('create', () => Sandbox.create({ timeoutMs, requestTimeoutMs: timeoutMs }));
const root: Node = { sandbox, sum: 0, story: 'root', timings: [created] };
nodes.set(sandbox.sandboxId, root);
try {
  const handle = await sandbox.commands.run(counter, { background: true, stdin: true, timeoutMs: 0 });
  const { pid } = handle;
  await handle.disconnect();
  await sandbox.files.write('story.txt', root.story);
  await diverge(root, pid, 1);

  const [first, second] = await fork(root, 4, pid, 10);
  assert.ok(first && second);
  await fork(first, 2, pid, 100);
  await diverge(root, pid, 5000);

  second.timings.push((await timed('pause', () => second.sandbox.pause()))[1]);
  second.timings.push((await timed('resume', () => second.sandbox.connect({ timeoutMs })))[1]);

  for (const node of nodes.values()) await check(node, pid);
  await printTree(sandbox.sandboxId);
  console.log(`\nAll ${nodes.size} have process ${pid}, its memory and the file, and each diverged alone.`);
} finally {
  await Promise.all([...nodes.values()].map((node) => node.sandbox.kill()));
}
