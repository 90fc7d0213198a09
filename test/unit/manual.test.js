/** The README and the pages under docs/ point only at things that exist. */
import assert from 'node:assert/strict';
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { test } from 'node:test';
import { withoutCodeBlocks } from '../support/markdown.js';
import { repository } from '../support/processes.js';

const manual = readdirSync(join(repository, 'docs'))
  .filter((name) => name.endsWith('.md'))
  .map((name) => join('docs', name));
const pages = ['README.md', ...manual];

const exists = (path) => existsSync(join(repository, path));
const matchesIn = (page, pattern) =>
  [...withoutCodeBlocks(readFileSync(join(repository, page), 'utf8')).matchAll(pattern)].map(([, found]) => found);

/** As GitHub makes them from headings. */
const anchorsOf = (page) =>
  matchesIn(page, /^#+ (.+)$/gm).map((heading) =>
    heading
      .toLowerCase()
      .replace(/[^\w\- ]/g, '')
      .replaceAll(' ', '-'),
  );

const relativeLinksOf = (page) =>
  matchesIn(page, /\]\((?!https?:)([^)]+)\)/g).map((link) => {
    const [path, anchor] = link.split('#');
    return { page, target: path === '' ? page : join(dirname(page), path), anchor };
  });

const resolves = ({ target, anchor }) => exists(target) && (anchor === undefined || anchorsOf(target).includes(anchor));

test('every relative link and anchor resolves', () => {
  const broken = pages.flatMap(relativeLinksOf).filter((link) => !resolves(link));
  assert.deepEqual(broken, []);
});

test('the README links to every page', () => {
  const linked = relativeLinksOf('README.md').map(({ target }) => target);
  const unlisted = manual.filter((page) => !linked.includes(page));
  assert.deepEqual(unlisted, []);
});

test('every path of the source that a page names exists', () => {
  const folders =
    'activities|api|bench|bin|cli|client|console|domain|examples|host|infra|interpreter|native|storage|test|workers|workflows';
  const quotedPath = new RegExp(`\`((?:${folders})/[\\w./-]*)\``, 'g');
  const named = pages.flatMap((page) => matchesIn(page, quotedPath).map((path) => ({ page, path })));
  assert.notEqual(named.length, 0);
  const missing = named.filter(({ path }) => !exists(path));
  assert.deepEqual(missing, []);
});
