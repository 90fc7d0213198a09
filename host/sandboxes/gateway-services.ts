import { ignore } from '../../domain/async.js';
import type { VolumeContents } from '../../storage/volumes/contents.js';
import type { PullProxy } from '../images/pull-proxy.js';
import { volumesPort } from '../network/addresses.js';
import { needsWebProxy } from '../network/rules.js';
import type { Slot } from '../network/slot.js';
import type { HostedSandbox } from '../vmm/vms.js';
import { createVolumeServer } from '../volumes/server.js';
import type { GuestsProxy, WebProxy } from '../web-proxy/web-proxy.js';

export interface GatewayParts {
  readonly pullProxy: PullProxy;
  readonly webProxy: WebProxy;
  readonly volumes: { readonly contents: VolumeContents; readonly bytesPerSecond: number };
}

/** What a host serves in one sandbox's network, besides DNS. Each listens only if the sandbox needs it. */
export class GatewayServices {
  readonly listening: Promise<unknown>;
  #webProxy: Promise<GuestsProxy> | undefined;

  constructor(
    private readonly slot: Slot,
    { team, defaults, mounts }: HostedSandbox,
    private readonly parts: GatewayParts,
    onFault: (message: string) => void,
  ) {
    this.listening = Promise.all([
      defaults.pullsThroughHost && parts.pullProxy.serve(slot, team),
      // A snapshot's old mounts must get an answer too, or they could not be unmounted.
      (mounts ?? defaults.hadMounts) &&
        slot.serve(createVolumeServer({ ...parts.volumes, mounts: mounts ?? [], onFault }), volumesPort),
      this.followRules(),
    ]);
    this.listening.catch(ignore);
  }

  /** Call whenever the slot's rules have changed. */
  async followRules(): Promise<void> {
    if (needsWebProxy(this.slot.egress)) this.#webProxy ??= this.parts.webProxy.serve(this.slot);
    (await this.#webProxy)?.review();
  }
}
