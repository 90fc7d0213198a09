/** What the real skopeo says of an image's layers, in each form that an image comes in. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { sha256 } from '../../dist/domain/keys.js';
import { describeLayers } from '../../dist/host/templates/layer-facts.js';
import { file, tarOf, writeLayout } from '../support/images.js';
import { scratchFolder } from '../support/processes.js';

const layers = [[file('first')], [file('second')]];
const skopeo = (...args) => execFileSync('skopeo', ['--override-os=linux', '--override-arch=amd64', ...args]);
const inspect = async (image, ...flags) => skopeo('inspect', ...flags, image);

/** Puts a list of platforms in front of the layout's image. */
function nest(layout) {
  const [{ annotations, ...manifest }] = JSON.parse(readFileSync(join(layout, 'index.json'))).manifests;
  const manifests = [{ ...manifest, platform: { os: 'linux', architecture: 'amd64' } }];
  const mediaType = 'application/vnd.oci.image.index.v1+json';
  const list = JSON.stringify({ schemaVersion: 2, mediaType, manifests });
  writeFileSync(join(layout, 'blobs/sha256', sha256(list)), list);
  const entry = { mediaType, digest: `sha256:${sha256(list)}`, size: list.length, annotations };
  writeFileSync(join(layout, 'index.json'), JSON.stringify({ schemaVersion: 2, manifests: [entry] }));
  return layout;
}

test("an image's layers are known before they are fetched", async (t) => {
  const home = scratchFolder();
  t.after(() => rmSync(home, { recursive: true }));
  const plain = `oci:${writeLayout(join(home, 'plain'), layers)}`;
  const nested = `oci:${nest(writeLayout(join(home, 'nested'), layers))}`;
  const archive = `docker-archive:${join(home, 'saved.tar')}`;
  skopeo('copy', '--quiet', plain, archive);
  const describe = async (image, through = inspect) =>
    describeLayers(image, await through(image, '--config', '--raw'), through);

  const diffIds = layers.map((layer) => `sha256:${sha256(tarOf(layer))}`);
  for (const image of [plain, nested, archive]) {
    const found = (await describe(image)).map(({ diffId, bytes }) => [diffId, bytes > 0]);
    assert.deepEqual(
      found,
      diffIds.map((id) => [id, image !== nested]),
      image,
    );
  }

  const own = `docker://registry/image@sha256:${sha256(await inspect(plain, '--raw'))}`;
  const asRegistry = (image, ...flags) => inspect(image === own ? plain : nested, ...flags);
  assert.deepEqual(await describe('docker://registry/image@sha256:list', asRegistry), await describe(plain));
});
