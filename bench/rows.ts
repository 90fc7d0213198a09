export interface Row {
  readonly measure: string;
  readonly figures: string;
  /** Absent where the row has no target. */
  readonly target?: { readonly value: number; readonly atMost?: number; readonly atLeast?: number };
  /** Every sample, for `--json`. */
  readonly samples?: Readonly<Record<string, unknown>>;
}

export const isMet = ({ target }: Row): boolean =>
  !target || (target.value <= (target.atMost ?? Infinity) && target.value >= (target.atLeast ?? -Infinity));

export function quantile(samples: readonly number[], share: number): number {
  const sorted = samples.toSorted((a, b) => a - b);
  const at = share * (sorted.length - 1);
  const below = sorted[Math.floor(at)] ?? NaN;
  const above = sorted[Math.ceil(at)] ?? NaN;
  return below + (above - below) * (at % 1);
}

export const median = (samples: readonly number[]): number => quantile(samples, 0.5);

export async function timed(work: () => Promise<unknown>): Promise<number> {
  const startedAt = performance.now();
  await work();
  return performance.now() - startedAt;
}

/** Named lists of times, in milliseconds. */
export class Samples {
  readonly all: Record<string, number[]> = {};

  add(name: string, value: number): void {
    this.all[name] ??= [];
    this.all[name].push(value);
  }

  median(name: string): number {
    return median(this.all[name] ?? []);
  }

  /** p50 (p95). */
  show(name: string): string {
    const round = (ms: number): string => ms.toFixed(ms < 20 ? 1 : 0);
    return `${round(this.median(name))} (${round(quantile(this.all[name] ?? [], 0.95))}) ms`;
  }

  ratio(measure: string, name: string, base: string, bound: { atMost?: number; atLeast?: number }): Row {
    const figures = `${this.show(name)} against ${this.show(base)}`;
    const samples = { [name]: this.all[name], [base]: this.all[base] };
    return { measure, figures, target: { value: this.median(name) / this.median(base), ...bound }, samples };
  }

  /** The medians of all whose names start so. */
  breakdown(measure: string, prefix: string): Row {
    const names = Object.keys(this.all).filter((name) => name.startsWith(prefix));
    const figures = names.map((name) => `${name.slice(prefix.length)} ${this.median(name).toFixed(0)}`).join(', ');
    return { measure, figures, samples: Object.fromEntries(names.map((name) => [name, this.all[name]])) };
  }
}
