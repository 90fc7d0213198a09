/** The guest agent's modules depend on each other in one direction only, which the head of its main.c shows. */
import assert from 'node:assert/strict';
import { readdirSync, readFileSync } from 'node:fs';
import { parse } from 'node:path';
import { test } from 'node:test';

const folder = new URL('../../native/agent/', import.meta.url);
const read = (file) => readFileSync(new URL(file, folder), 'utf8');
const captured = (text, pattern) => [...text.matchAll(pattern)].map((match) => match[1]);

const files = readdirSync(folder).map((file) => ({
  module: parse(file).name,
  code: read(file).replace(/\/\*.*?\*\//gs, ''),
}));

/** The module that defines each function which is not static. */
const owners = new Map(
  files.flatMap(({ module, code }) =>
    captured(code, /^(?!static)\w[\w *]*?(\w+)\([^;{]*\) \{/gm).map((name) => [name, module]),
  ),
);

/** By what it includes, and by the functions that it names, wherever those were declared. */
function modulesUsedBy({ module, code }) {
  const included = captured(code, /#include "(\w+)\.h"/g);
  const called = captured(code.replace(/"[^"\n]*"/g, ''), /(\w+)/g).flatMap((word) => owners.get(word) ?? []);
  return [...included, ...called].filter((other) => other !== module);
}

test("each of the agent's modules uses only those below it, so there is no cycle", () => {
  const layers = captured(read('main.c'), /^ \* {3}(\w.*)$/gm).map((line) => line.split(/ +/));
  assert.deepEqual(layers.flat().sort(), [...new Set(files.map(({ module }) => module))].sort());
  assert.equal(owners.get('link_reply'), 'link');
  const depthOf = (module) => layers.findIndex((layer) => layer.includes(module));
  for (const file of files) {
    for (const other of modulesUsedBy(file)) {
      assert.ok(depthOf(other) > depthOf(file.module), `${file.module} uses ${other}, which is not below it`);
    }
  }
});
