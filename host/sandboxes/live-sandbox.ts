import { messageOf } from '../../domain/errors.js';
import type { LogEntry } from '../../domain/http/envd.js';
import type { Keys } from '../../domain/keys.js';
import type { Machine } from '../../domain/fleet/machine.js';
import type { Egress } from '../../domain/sandbox/network.js';
import type { Ingress, Placement } from '../../domain/sandbox/sandbox.js';
import type { CommandDefaults } from '../../domain/templates/template.js';
import { defaultPath, hostName } from '../guest/conventions.js';
import { Guest } from '../guest/guest.js';
import { mountVolumes } from '../volumes/mounting.js';
import { type GatewayParts, GatewayServices } from './gateway-services.js';
import { HealthCheck } from './health.js';
import { Metrics } from './metrics.js';
import type { Slot } from '../network/slot.js';
import type { Site } from '../network/site.js';
import type { VmRecord } from '../vmm/vms.js';

const maxLogEntries = 1000;
const maxLogLength = 300;

interface Cuttable {
  destroy(): unknown;
  once(event: 'close', listener: () => void): unknown;
}

export interface LiveSandboxParts extends GatewayParts {
  readonly keys: Keys;
  readonly site: Site;
}

/** A sandbox that runs on this host. Its VMM may change at a capture; its guest, network and clients' streams do not. */
export class LiveSandbox {
  readonly guest: Guest;
  readonly metrics: Metrics;
  readonly health: HealthCheck;
  /** The latest events, oldest first. */
  readonly log: LogEntry[] = [];
  /** Set when it is frozen for a capture. */
  onRunning: () => void = () => undefined;
  /** Set, by the time that the guest is ready, if its volumes could not be mounted. */
  mountFault: Error | undefined;
  /** The first time that the store failed a call on its volumes, or kept it waiting. */
  volumeFault: string | undefined;
  readonly #gateway: GatewayServices;
  /** Unsealed on first need, so that a worker can adopt the VM before it has the cluster's earlier secrets. */
  #ownVariables: Readonly<Record<string, string>> | undefined;
  #site: Site;
  readonly #streams = new Set<Cuttable>();
  readonly #closing = new AbortController();

  constructor(
    public vm: VmRecord,
    readonly slot: Slot,
    private readonly parts: LiveSandboxParts,
  ) {
    const { sandboxId, mounts, defaults } = vm.tenant;
    this.#site = parts.site;
    this.#gateway = new GatewayServices(slot, vm.tenant, parts, (message) => {
      this.volumeFault ??= message;
      this.note(`The ${message}`);
    });
    this.guest = new Guest(sandboxId, async () => {
      if (vm.wasBooted && defaults.container && !defaults.isStack) await this.guest.agent('becomeContainer');
      await this.#gateway.listening;
      await this.equip();
      if (!mounts && !defaults.hadMounts) return;
      // A guest that has broken its own mounts must still resume.
      await mountVolumes(this.guest, mounts ?? []).catch((error: unknown) => {
        this.mountFault = error as Error;
        this.note(messageOf(error));
      });
    });
    this.health = new HealthCheck(this.guest);
    this.metrics = new Metrics(this.guest, vm.tenant.machine.cpuCount, this.#closing.signal);
  }

  get environment(): Readonly<Record<string, string>> {
    const { sandboxId, templateId, defaults } = this.vm.tenant;
    this.#ownVariables ??= this.parts.keys.unseal(defaults.environment);
    const given = { PATH: defaultPath, ...this.#site.variables, ...this.#ownVariables };
    return defaults.container
      ? { HOSTNAME: hostName, ...given }
      : { ...given, E2B_SANDBOX: 'true', E2B_SANDBOX_ID: sandboxId, E2B_TEMPLATE_ID: templateId };
  }

  /** Gives the guest the site's settings, and the web proxy's authority if it has header rules. May be repeated. */
  async equip(): Promise<void> {
    if (this.slot.egress?.headerRules) this.#site = await this.parts.webProxy.trustingSite;
    await this.#site.equipSandbox(this.guest.files);
  }

  async setRules(egress: Egress | undefined): Promise<void> {
    // Fails here, while the old rules still hold, if the seal does not open.
    if (egress?.headerRules) this.parts.keys.unseal(egress.headerRules);
    await this.slot.setRules(egress);
    await this.#gateway.followRules();
    if (egress?.headerRules) await this.equip();
  }

  get sandboxId(): string {
    return this.vm.tenant.sandboxId;
  }

  get placement(): Placement {
    return this.vm.tenant.placement;
  }

  get machine(): Machine {
    return this.vm.tenant.machine;
  }

  get defaults(): CommandDefaults {
    return this.vm.tenant.defaults;
  }

  get ingress(): Ingress | undefined {
    return this.vm.tenant.ingress;
  }

  get isClosed(): boolean {
    return this.#closing.signal.aborted;
  }

  get streamCount(): number {
    return this.#streams.size;
  }

  note(message: string): void {
    if (this.log.push({ at: Date.now(), message: message.slice(0, maxLogLength) }) > maxLogEntries) this.log.shift();
  }

  track(stream: Cuttable): void {
    this.#streams.add(stream);
    stream.once('close', () => this.#streams.delete(stream));
  }

  /** Streams are cut first, with no last event: that is how E2B's clients know that a sandbox has gone. */
  close(error: Error): void {
    this.#closing.abort();
    for (const stream of this.#streams) stream.destroy();
    this.guest.close(error);
    this.slot.close();
  }
}
