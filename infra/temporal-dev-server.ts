import { searchAttributes } from '../domain/temporal/names.js';

/** Together these take an update that runs one activity from about 100 ms to about 30. */
export const temporalSettings = {
  'history.transferProcessorMaxPollRPS': 1000,
  'history.visibilityProcessorMaxPollRPS': 1000,
  'history.timerProcessorMaxPollRPS': 1000,
  // Or no timer and no retry comes sooner than a second.
  'history.timerProcessorMaxTimeShift': '50ms',
  'matching.numTaskqueueReadPartitions': 1,
  'matching.numTaskqueueWritePartitions': 1,
  'frontend.namespaceRPS.visibility': 500,
  // Each host keeps ten polls open, and the default allows 1,200 in all.
  'frontend.namespaceCount': 20_000,
};

export interface DevServer {
  readonly program: string;
  readonly databaseFile: string;
  readonly ip: string;
  readonly port: number;
  readonly uiPort: number;
}

export function devServerCommand({ program, databaseFile, ip, port, uiPort }: DevServer): [string, ...string[]] {
  const typeNames = { KEYWORD: 'Keyword', DATETIME: 'Datetime', INT: 'Int', KEYWORD_LIST: 'KeywordList' };
  return [
    program,
    ...['server', 'start-dev', '--disable-config-env', '--disable-config-file', '--log-level', 'error'],
    ...['--db-filename', databaseFile, '--ip', ip, '--port', String(port), '--ui-port', String(uiPort)],
    // An acknowledged call then survives a power cut.
    ...['--sqlite-pragma', 'journal_mode=WAL', '--sqlite-pragma', 'synchronous=FULL'],
    ...Object.entries(temporalSettings).flatMap(([key, value]) => [
      '--dynamic-config-value',
      `${key}=${JSON.stringify(value)}`,
    ]),
    ...Object.entries(searchAttributes).flatMap(([name, type]) => ['--search-attribute', `${name}=${typeNames[type]}`]),
  ];
}
