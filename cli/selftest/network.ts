/** Each rule is tried on a site that the guest has just reached, so that a dead network cannot pass for one. */
import { everywhere } from '../../domain/sandbox/network.js';
import { Skipped } from './report.js';
import type { Trial } from './trial.js';

export const networkCheck = 'network rules';

/** Any answer will do. A proxy of the guest's would be judged in place of the site. */
const request = `curl --silent --insecure --head --noproxy '*' --output /dev/null --write-out '%{exitcode} %{remote_ip}' \\
  --url "$1" --max-time "$2" --connect-to "::$3:" || true`;
/** curl's statuses for a connection that is refused, and one that is never answered. */
const neverConnected = ['7', '28'];
const unresolved = '6';
const waitSeconds = 10;

export async function tryNetworkRules(trial: Trial, site: URL, hostUrl: URL, timeScale: number): Promise<string> {
  async function ask(from: Trial, url: URL, at = '') {
    const [status = '', address = ''] = (await from.run(request, url.href, String(waitSeconds * timeScale), at)).split(
      ' ',
    );
    return { status, address, isAnswered: status === '0' };
  }

  // In a guest, a loopback address would be its own.
  const isLoopback = /^(127\.|localhost$|\[::1]$)/.test(hostUrl.hostname);
  const ofHost = isLoopback ? unresolved : (await ask(trial, hostUrl)).status;
  if (ofHost !== unresolved && !neverConnected.includes(ofHost)) {
    throw new Error(`A guest reaches its host's port, ${hostUrl.host}; see COPPICE_NETWORK_ALLOW`);
  }
  const { isAnswered, address } = await ask(trial, site);
  if (!isAnswered) throw new Skipped(`Its guest does not reach ${site.origin}, which --site names`);

  // At its address, since a name that is only not resolved would say nothing of the firewall.
  const reachesAddress = async (from: Trial): Promise<boolean> => (await ask(from, site, address)).isAnswered;
  await trial.call('PUT', 'network', { denyOut: [everywhere] });
  if (await reachesAddress(trial)) throw new Error(`denyOut does not block ${site.host}`);
  const child = await trial.fork();
  if (await reachesAddress(child)) throw new Error(`A fork's child reaches ${site.host}, which its source may not`);
  await child.kill();
  await trial.call('PUT', 'network', { denyOut: [everywhere], allowOut: [site.hostname] });
  if (!(await ask(trial, site)).isAnswered) throw new Error(`allowOut does not open ${site.host}`);
  const port = ofHost === unresolved ? 'has no address that a guest could try' : 'is closed';
  return `${site.host} is open, denied (in a fork too), then allowed; the host's port ${port}`;
}
