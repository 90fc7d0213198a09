import { findOnPath } from '../../dist/host/find-on-path.js';
import { installFromCondaForge } from '../../dist/infra/setup/programs.js';
import { inCache } from '../support/long-tools.js';
import { installTemporalServer } from '../support/temporal-release.js';

export default async function install() {
  await installTemporalServer();
  if (findOnPath('micromamba')) await installFromCondaForge(inCache('postgres-16'), 'postgresql=16', 'rclone');
}
