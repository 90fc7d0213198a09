import { installStandInImages } from '../support/stand-in-images.js';
import { installTemporalServer, installTemporalUi } from '../support/temporal-release.js';
import { installDebian } from './debian.js';

export default async function install() {
  await installDebian('bookworm');
  await installStandInImages('postgres');
  await installTemporalServer();
  await installTemporalUi();
}
