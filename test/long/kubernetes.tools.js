import { findOnPath } from '../../dist/host/find-on-path.js';
import { installFromCondaForge } from '../../dist/infra/setup/programs.js';
import { inCache } from '../support/long-tools.js';

export default async function install() {
  if (!findOnPath('micromamba')) return;
  await installFromCondaForge(inCache('kubernetes'), 'kubernetes-server', 'kubernetes-client', 'etcd');
}
