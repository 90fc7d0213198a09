import { messageOf } from '../../domain/errors.js';
import type { Check } from '../../domain/fleet/checks.js';
import { hideSecrets } from '../../domain/process/secrets.js';
import { counted, printTable } from '../output.js';

export interface Finding {
  readonly check: string;
  /** A host's id, `hosts` for them all, `api`, or `here` for the machine that runs the command. */
  readonly where: string;
  readonly result: 'passed' | 'failed' | 'skipped';
  readonly detail: string;
}

export interface Latency {
  readonly call: 'resume' | 'fork';
  readonly hostId: string;
  readonly medianMs: number;
  readonly slowestMs: number;
  readonly targetMs: number;
  readonly isMet: boolean;
}

/** Thrown by a check that cannot be made on this cluster. */
export class Skipped extends Error {}

/** What the self-test has found so far. */
export class Report {
  constructor(
    readonly findings: Finding[] = [],
    readonly latencies: Latency[] = [],
  ) {}

  copy(): Report {
    return new Report([...this.findings], [...this.latencies]);
  }

  get hasPassed(): boolean {
    return this.findings.every(({ result }) => result !== 'failed');
  }

  /** `work` gives the detail of a pass. Returns whether it passed. */
  async attempt(check: string, where: string, work: () => Promise<string>): Promise<boolean> {
    const { result, detail } = await work().then(
      (text) => ({ result: 'passed' as const, detail: text }),
      (error: unknown) => ({
        result: error instanceof Skipped ? ('skipped' as const) : ('failed' as const),
        detail: messageOf(error),
      }),
    );
    this.add({ check, where, result, detail });
    return result === 'passed';
  }

  add(finding: Finding): void {
    this.findings.push({ ...finding, detail: hideSecrets(finding.detail) });
  }

  /** For a check that can be skipped only for a cause that would hold on every host. */
  failSkipsIfAnyPassed(check: string, remark: string): void {
    if (!this.findings.some((finding) => finding.check === check && finding.result === 'passed')) return;
    for (const [at, finding] of this.findings.entries()) {
      if (finding.check !== check || finding.result !== 'skipped') continue;
      this.findings[at] = { ...finding, result: 'failed', detail: `${finding.detail}. ${remark}` };
    }
  }

  addCheck(check: string, where: string, { ms, failure }: Check): boolean {
    this.add({ check, where, result: failure === undefined ? 'passed' : 'failed', detail: failure ?? `in ${ms} ms` });
    return failure === undefined;
  }

  toJSON() {
    // Hosts are tried side by side, so their findings come mixed.
    const places = [...new Set(this.findings.map(({ where }) => where))];
    const findings = this.findings.toSorted((a, b) => places.indexOf(a.where) - places.indexOf(b.where));
    const latencies = this.latencies.toSorted((a, b) => a.hostId.localeCompare(b.hostId));
    return { format: 1, passed: this.hasPassed, findings, latencies };
  }

  print(): void {
    const { findings, latencies } = this.toJSON();
    const rows = findings.map(({ result, check, where, detail }) => [
      result === 'failed' ? 'FAILED' : result,
      check,
      where,
      detail,
    ]);
    printTable([['RESULT', 'CHECK', 'WHERE', 'DETAIL'], ...rows]);
    if (latencies.length > 0) {
      const times = latencies.map(({ call, hostId, medianMs, slowestMs, targetMs, isMet }) => [
        call,
        hostId,
        medianMs,
        slowestMs,
        targetMs,
        isMet ? 'met' : 'missed',
      ]);
      console.log();
      printTable([['CALL', 'HOST', 'MEDIAN ms', 'SLOWEST ms', 'TARGET ms', ''], ...times]);
    }
    const count = (wanted: Finding['result']): number => findings.filter(({ result }) => result === wanted).length;
    console.log(
      `\n${counted(count('passed'), 'check')} passed, ${count('failed')} failed, ${count('skipped')} skipped.`,
    );
  }
}
