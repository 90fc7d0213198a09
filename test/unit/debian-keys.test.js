/** The fixture is Debian's own signed index of Debian 12, which has no date of expiry. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { chmodSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { test } from 'node:test';
import { pathToFileURL } from 'node:url';
import { gunzipSync } from 'node:zlib';
import { requireIsolation } from '../support/isolate.js';
import { repository, runToEnd, scratchFolder } from '../support/processes.js';

const index = gunzipSync(readFileSync(join(repository, 'test/fixtures/bookworm-InRelease.gz')));

/** As on Ubuntu 22.04: apt trusts no key of Debian's, and the Debian keyring has only an unrelated one. */
const asOldUbuntu = `
  mount --bind "$0/trusted" /etc/apt/trusted.gpg.d
  mount --bind "$0/old.gpg" /usr/share/keyrings/debian-archive-keyring.gpg
  exec "$@"`;

/** Starts the base image against a mirror that has only this index. apt asks for more once it believes it. */
async function isBelieved(t, served, { hasGpg }) {
  requireIsolation();
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  chmodSync(folder, 0o755);
  for (const name of ['trusted', 'bin']) mkdirSync(join(folder, name));
  writeFileSync(join(folder, 'old.gpg'), readFileSync('/usr/share/keyrings/debian-archive-removed-keys.gpg'));
  if (!hasGpg) writeFileSync(join(folder, 'bin/gpg'), '#!/bin/sh\nexit 127\n', { mode: 0o755 });
  const asked = [];
  const mirror = createServer(({ url }, response) => {
    asked.push(url);
    if (url.endsWith('/dists/bookworm/InRelease')) response.end(served);
    else response.writeHead(404).end();
  });
  await once(mirror.listen(0, '127.0.0.1'), 'listening');
  t.after(() => mirror.close().closeAllConnections());
  const build = `const { ensureGuestFiles } = await import('${pathToFileURL(repository)}dist/infra/setup/guest.js');
    await ensureGuestFiles({ cacheDir: process.argv[1] });`;
  const { stderr } = await runToEnd(
    [
      'unshare',
      '--mount',
      'sh',
      '-ec',
      asOldUbuntu,
      folder,
      process.execPath,
      '--input-type=module',
      '-e',
      build,
      folder,
    ],
    {
      http_proxy: `http://127.0.0.1:${mirror.address().port}`,
      no_proxy: '',
      PATH: `${folder}/bin:${process.env.PATH}`,
    },
  );
  assert.ok(
    asked.some((url) => url.endsWith('/dists/bookworm/InRelease')),
    stderr,
  );
  return asked.some((url) => url.includes('/dists/bookworm/main/'));
}

test("the base image's build trusts Debian 12 where the machine's keyring is older, with gpg or without", async (t) => {
  for (const hasGpg of [true, false]) assert.equal(await isBelieved(t, index, { hasGpg }), true);
});

test('it does not trust an index that was changed', async (t) => {
  const changed = index.toString().replace('Label: Debian', 'Label: Naibed');
  assert.equal(await isBelieved(t, changed, { hasGpg: false }), false);
});
