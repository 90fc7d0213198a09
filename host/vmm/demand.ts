import type { Size } from '../../domain/fleet/machine.js';
import type { Egress } from '../../domain/sandbox/network.js';

/** So that a start which follows another closely has one too. */
const minWanted = 2;
/** Starts this close to the first of them are one burst. */
const burstMs = 1000;
const burstKeptMs = 120_000;
const expectedForMs = 5000;

/** How many standby VMMs of one size are worth keeping: enough for the widest recent burst, or for what is announced. */
export class Demand {
  /** The rules that were last asked for, which the next start most likely has too. */
  egress: Egress | undefined;
  #burst = { count: 0, at: -Infinity };
  #widest = { count: 0, at: -Infinity };
  #expected = { count: 0, arrived: 0, at: -Infinity };

  constructor(
    readonly size: Size,
    private readonly now: () => number,
  ) {}

  /** Starts that were announced, and have not come yet. */
  get expected(): number {
    return this.now() - this.#expected.at < expectedForMs ? this.#expected.count : 0;
  }

  get #widestCount(): number {
    return this.now() - this.#widest.at < burstKeptMs ? this.#widest.count : 0;
  }

  get wanted(): number {
    return Math.max(minWanted, this.#widestCount, this.expected);
  }

  expect(count: number): void {
    this.#expected = { count: this.expected + count, arrived: 0, at: this.now() };
  }

  countStart(): void {
    if (this.now() - this.#burst.at >= burstMs) this.#burst = { count: 0, at: this.now() };
    this.#burst.count++;
    this.#noteBurst(this.#burst.count);
    if (this.expected === 0) return;
    // The children of one fork are one burst too, however slowly they start.
    this.#expected.count--;
    this.#noteBurst(++this.#expected.arrived);
  }

  #noteBurst(count: number): void {
    if (count >= this.#widestCount) this.#widest = { count, at: this.now() };
  }
}
