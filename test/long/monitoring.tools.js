import { makeFolder, run } from '../../dist/infra/setup/steps.js';
import { inCache } from '../support/long-tools.js';

/** Only unpacked, since installing it would start a service. From Debian 13 on, promtool is a package of its own. */
const unpack = `apt-get download -qq prometheus $(apt-cache pkgnames promtool)
for file in *.deb; do dpkg-deb --extract "$file" .; rm "$file"; done`;

export default () =>
  makeFolder(inCache('prometheus'), "Unpacking Debian's Prometheus", (cwd) => run(['sh', '-ec', unpack], { cwd }));
