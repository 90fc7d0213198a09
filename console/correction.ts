import type { CorrectionRequest, Regrade } from '../domain/rl/inspection.js';
import { type Dialog, field, gauge, h, quiet, replace } from './dom.js';
import { runJob } from './server.js';
import { counted } from './wording.js';

/** The fields in which a person corrects a task's tests. */
export function correctionFields(ownCommand?: string) {
  const command = h('textarea', { rows: 4, spellcheck: 'false' }, ownCommand);
  const files = h('input', { type: 'file', multiple: '' });
  return {
    elements: [
      field(
        "Verifier's command",
        command,
        ownCommand === undefined ? "If this is empty, each task's own runs." : undefined,
      ),
      field('Test files', files, 'Each goes into /tests, over any file of its name.'),
    ],
    async read(): Promise<CorrectionRequest> {
      const texts = await Promise.all(
        [...(files.files ?? [])].map(async (file) => [file.name, await file.text()] as const),
      );
      return { command: command.value.trim() === '' ? undefined : command.value, files: Object.fromEntries(texts) };
    },
  };
}

function countsText({ regraded, changed, skipped, failed, error = '' }: Regrade): string {
  return [
    `Regraded ${counted(regraded, 'episode')}, and ${changed} changed. The old grades stay on record.`,
    skipped > 0 && `${counted(skipped, 'episode')} had no kept last checkpoint.`,
    failed > 0 && `${counted(failed, 'episode')} could not be regraded: ${error}`,
  ]
    .filter(Boolean)
    .join(' ');
}

/** Shows its progress, and then what it did, in `place`. */
export async function regrade(
  rolloutId: string,
  request: object,
  place: HTMLElement,
  { closed }: Dialog,
): Promise<void> {
  try {
    const counts = await runJob<Regrade>(
      `/rollouts/${rolloutId}/regrade`,
      request,
      ({ progress }) =>
        replace(place, progress && gauge(progress.done, progress.total), quiet('It goes on if you close this.')),
      closed,
    );
    replace(place, counts && h('p', {}, countsText(counts)));
  } catch (error) {
    replace(place);
    throw error;
  }
}
