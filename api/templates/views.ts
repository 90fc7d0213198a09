/** Templates and builds in the shapes that E2B's clients read. */
import type { Team } from '../../domain/teams/names.js';
import type { BuildRecord, LogEntry } from '../../domain/templates/build.js';
import { envdVersion } from '../../domain/http/envd.js';
import { defaultTag, type Template } from '../../domain/templates/template.js';
import { buildOfTag } from '../../storage/catalog/templates.js';
import { isoTime } from '../views.js';

const noBuildId = '00000000-0000-0000-0000-000000000000';

export const namesOf = ({ name }: Pick<Template, 'name'>): string[] => (name === undefined ? [] : [name]);

export type Summary = Pick<
  BuildRecord,
  'buildId' | 'status' | 'tags' | 'cpuCount' | 'memoryMb' | 'createdAt' | 'updatedAt'
>;

/** Oldest first: the builds that a template keeps, and those that were asked for lately. */
export function summariesOf(template: Template, records: readonly BuildRecord[]): Summary[] {
  const tagsOf = (buildId: string): string[] =>
    template.tags.flatMap((entry) => (entry.buildId === buildId ? entry.tag : []));
  const kept = template.builds.map(
    ({ buildId, machine: { cpuCount, memoryMb }, snapshot, createdAt = snapshot.takenAt, readyAt }) => {
      const updatedAt = readyAt ?? records.find((record) => record.buildId === buildId)?.updatedAt ?? createdAt;
      return { buildId, status: 'ready' as const, tags: tagsOf(buildId), cpuCount, memoryMb, createdAt, updatedAt };
    },
  );
  const others = records.filter(
    ({ status, buildId }) => status !== 'ready' && !kept.some((b) => b.buildId === buildId),
  );
  return [...kept, ...others].sort((a, b) => a.createdAt - b.createdAt);
}

export const buildView = (build: Summary) => ({
  buildID: build.buildId,
  status: build.status,
  createdAt: isoTime(build.createdAt),
  updatedAt: isoTime(build.updatedAt),
  cpuCount: build.cpuCount,
  memoryMB: build.memoryMb,
  tags: build.tags,
});

export function templateView(template: Template, records: readonly BuildRecord[], viewer: Team) {
  const owner = template.team === viewer || template.team === undefined ? '' : `${template.team}/`;
  const summaries = summariesOf(template, records);
  const byDefault = buildOfTag(template, defaultTag);
  const main = byDefault ?? template.builds.at(-1);
  const shown = summaries.find(({ buildId }) => buildId === main?.buildId) ?? summaries.at(-1);
  return {
    templateID: template.templateId,
    names: namesOf(template).map((name) => owner + name),
    aliases: namesOf(template),
    tags: template.tags.map(({ tag }) => tag),
    public: template.isPublic ?? false,
    isDefault: false,
    createdAt: isoTime(template.createdAt),
    updatedAt: isoTime(Math.max(template.createdAt, ...summaries.map(({ updatedAt }) => updatedAt))),
    createdBy: null,
    lastSpawnedAt: null,
    spawnCount: 0,
    buildCount: summaries.length,
    buildID: shown?.buildId ?? noBuildId,
    buildStatus: shown?.status ?? 'error',
    cpuCount: shown?.cpuCount ?? 0,
    memoryMB: shown?.memoryMb ?? 0,
    diskSizeMB: main?.machine.diskMb ?? 0,
    envdVersion,
    defaultBuild: byDefault && shown && buildView(shown),
  };
}

export const logEntryView = ({ at, level, message, step }: LogEntry) => ({
  timestamp: isoTime(at),
  level,
  message,
  step,
});
