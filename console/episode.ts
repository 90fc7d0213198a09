import type { EpisodeView, Grade } from '../domain/rl/episode.js';
import type { Blame } from '../domain/rl/inspection.js';
import type { Transcript, TranscriptEntry } from '../domain/rl/transcript.js';
import { type Address, amendAddress } from './address.js';
import { button, type Child, facts, gauge, h, link, type Page, quiet, row, showIfChanged } from './dom.js';
import { findJob, get, type Job, post, send, workflowLink } from './server.js';
import { drawGrade, openChanges, openCorrection, openGrade } from './step-dialogs.js';
import { openTerminal } from './terminal.js';
import { counted, outcomeLabels, printed, readable, rewardBadge, stateBadge, when } from './wording.js';

type Change = Blame['changes'][number];

/** A part of the transcript. It is drawn again only when its data changes. */
interface Part {
  readonly key: string;
  readonly data: unknown;
  readonly draw: () => Child[];
}

function checkpointsText({ checkpoints, keptUntil, endedAt }: EpisodeView): Child {
  if (keptUntil === undefined) return endedAt === null ? checkpoints.length : 'not kept; the option “keep” keeps them';
  return h('span', {}, checkpoints.length > 0 ? `${checkpoints.length}, which expire ` : 'expired ', when(keptUntil));
}

function factsOf(view: EpisodeView): HTMLElement {
  const { episodeId, rolloutId, rootId, parent, grade, sandboxId, state, reason } = view;
  const group = rolloutId && /g(\d+)m\d+a\d+$/.exec(episodeId)?.[1];
  const at = grade && grade.step !== view.nextIndex ? `, at step ${grade.step}` : '';
  return facts([
    [
      'Reward',
      grade ? h('span', {}, rewardBadge(grade.reward), ` ${outcomeLabels[grade.outcome]}${at}`) : 'not graded',
    ],
    ['State', h('span', {}, stateBadge(state), ` after ${counted(view.nextIndex, 'step')}`)],
    ['Ending', state === 'closed' && reason !== 'It was closed' && reason],
    ['Id', episodeId],
    ['Policy', view.policy],
    ['Rollout', rolloutId && link(`rollout/${rolloutId}`, rolloutId)],
    [
      'Branch of',
      parent && link(`episode/${parent.episodeId}?step=${parent.step}`, `${parent.episodeId}, at step ${parent.step}`),
    ],
    [
      'Branches',
      link(
        group ? `branches/${rolloutId}?group=${group}&node=${episodeId}` : `branches/${rootId}?node=${episodeId}`,
        'Open the tree',
      ),
    ],
    ['Checkpoints', checkpointsText(view)],
    ['Sandbox', sandboxId && link(`tree/${sandboxId}`, sandboxId)],
    ['Workflow', workflowLink(`episode-${episodeId}`)],
  ]);
}

function drawHead(view: EpisodeView): Child[] {
  const error = view.state === 'failed' ? view.reason : view.grade?.error;
  const warning = view.grade?.warning ?? view.warning;
  return [
    h('h1', {}, `Episode of ${view.task}`),
    error && h('div', { class: 'note bad' }, h('strong', {}, 'Error'), printed(error)),
    warning && h('p', { class: 'note' }, readable(warning)),
    factsOf(view),
  ];
}

const changeText = ({ before, after }: Change): Child[] => ['reward ', rewardBadge(before), ' → ', rewardBadge(after)];

function drawBlame(
  job: Job<Blame> | undefined,
  { grade }: EpisodeView,
  goTo: (step: number) => void,
  stop: () => unknown,
): Child[] {
  if (job?.state === 'running') {
    return [
      row(
        'Grading each checkpoint…',
        job.progress && gauge(job.progress.done, job.progress.total),
        button('Stop', stop),
      ),
    ];
  }
  if (job?.state === 'failed') return [h('p', { class: 'note bad' }, job.message)];
  if (!job?.result) return [];
  const { grades, changes, failures } = job.result;
  const labelOf = ({ step, since }: Change): string =>
    since === step - 1 ? `Step ${step}` : `Steps ${since + 1} to ${step}`;
  const itemOf = (change: Change) =>
    h(
      'li',
      {},
      button(labelOf(change), () => goTo(change.step), { class: 'link' }),
      ': ',
      ...changeText(change),
    );
  return [
    grades[0] &&
      grades[0].correctedTaskId !== grade?.correctedTaskId &&
      quiet('By other tests than the episode now has:'),
    changes.length > 0 && h('ul', { 'aria-label': 'Changes of the reward' }, ...changes.map(itemOf)),
    grades[0] &&
      changes.length === 0 &&
      row('The reward is', rewardBadge(grades[0].reward), `at ${counted(grades.length, 'checkpoint')}.`),
    ...failures.map(({ step, error }) => h('p', { class: 'note bad' }, `Step ${step} could not be graded: ${error}`)),
  ];
}

function stepHeading({ episodeId, checkpoints }: EpisodeView, step: number, change: Change | undefined): HTMLElement {
  const name = step === 0 ? 'Set-up' : `Step ${step}`;
  const earlier = checkpoints.findLast((each) => each < step);
  const tool = (label: string, act: () => unknown) =>
    button(label, act, { 'aria-label': `${label}, ${name.toLowerCase()}`, 'data-key': `${label} ${step}` });
  const tools = row(
    tool('Terminal', () => openTerminal(episodeId, step)),
    earlier !== undefined && tool('Changed files', () => openChanges(episodeId, earlier, step)),
    tool('Grade', () => openGrade(episodeId, step)),
  );
  const heading = h('h2', { id: `step-${step}`, tabindex: -1, 'data-key': name }, name);
  return h(
    'div',
    { class: 'row title' },
    row(heading, change && h('span', {}, ...changeText(change))),
    checkpoints.includes(step) && tools,
  );
}

function drawEntry({ message, reasoning, calls }: TranscriptEntry): Child[] {
  return [
    reasoning && h('details', {}, h('summary', {}, 'Reasoning'), printed(reasoning, 'message')),
    message && printed(message, 'message'),
    ...calls.flatMap(({ command, output }) => [printed(command, 'command'), output && printed(output)]),
    !message && !reasoning && calls.length === 0 && quiet('The policy said nothing, and ran nothing.'),
  ];
}

function gradePart(grade: Grade & { replacedAt?: string }, key: string): Part {
  const { step, replacedAt } = grade;
  const title = replacedAt ? ['Earlier grade, replaced ', when(replacedAt)] : [`Grade at step ${step}`];
  return { key, data: grade, draw: () => [h('h2', {}, ...title), ...drawGrade(grade)] };
}

/** In the order in which things happened, so a grade stands at its step. */
function partsOf({ episode, entries, agentOutput }: Transcript, changes: readonly Change[]): Part[] {
  const { grade, earlierGrades = [], checkpoints, endedAt, nextIndex } = episode;
  const stepPart = (step: number, entry?: TranscriptEntry): Part => {
    const change = changes.find((each) => each.step === step);
    const data = [entry, change, checkpoints.includes(step), checkpoints.findLast((each) => each < step)];
    return {
      key: `step ${step}`,
      data,
      draw: () => [stepHeading(episode, step, change), ...(entry ? drawEntry(entry) : [])],
    };
  };
  const toldPart = (entry: TranscriptEntry, at: number): Part => {
    const title = { system: 'System', user: 'User', agent: 'Repeated to the model' }[entry.source];
    return { key: `told ${at}`, data: entry, draw: () => [h('h2', {}, title), ...drawEntry(entry)] };
  };
  const notice = (key: string, ...children: Child[]): Part => ({ key, data: key, draw: () => children });
  const story = entries.map((entry, at) =>
    entry.step === undefined ? toldPart(entry, at) : stepPart(entry.step, entry),
  );
  const next = entries.findIndex(({ step }) => step !== undefined && step > (grade?.step ?? Infinity));
  const cut = next < 0 ? entries.length : next;
  return [
    ...(checkpoints.includes(0) ? [stepPart(0)] : []),
    ...story.slice(0, cut),
    ...(nextIndex > 0
      ? []
      : [
          notice(
            `none ${endedAt ?? ''}`,
            quiet(endedAt === null ? 'No step has been taken yet.' : 'It took no steps.'),
          ),
        ]),
    ...(grade ? [gradePart(grade, 'grade')] : []),
    ...earlierGrades.toReversed().map((earlier) => gradePart(earlier, `earlier ${earlier.regradeId}`)),
    ...story.slice(cut),
    ...(agentOutput ? [notice('agent', h('h2', {}, 'The agent printed'), printed(agentOutput))] : []),
  ];
}

/** Leaves alone the parts that stay, with their focus and any selection. */
function showParts(place: HTMLElement, parts: readonly Part[]): void {
  const keys = new Set(parts.map(({ key }) => key));
  const sections = () => [...place.children] as HTMLElement[];
  for (const section of sections()) if (!keys.has(section.dataset.part ?? '')) section.remove();
  const known = new Map(sections().map((section) => [section.dataset.part, section]));
  let next = place.firstElementChild;
  for (const { key, data, draw } of parts) {
    const section = known.get(key) ?? h('section', { 'data-part': key });
    if (section === next) next = section.nextElementSibling;
    else place.insertBefore(section, next);
    showIfChanged(section, data, draw);
  }
}

export function episodePage({ id: episodeId, query }: Address): Page {
  const path = `/episodes/${episodeId}`;
  const head = h('div');
  const tools = h('div');
  const blamed = h('div', { role: 'status' });
  const story = h('div', { class: 'story' });
  let transcript: Transcript | undefined;
  /** The episode's state when the transcript was asked for. */
  let seen = '';
  let blame: Job<Blame> | undefined;

  const goTo = (step: number | string): void => {
    amendAddress({ step: String(step) });
    const heading = document.getElementById(`step-${step}`);
    heading?.focus({ preventScroll: true });
    heading?.scrollIntoView();
  };
  const draw = (): void => {
    const shown = transcript;
    if (!shown) return;
    const { episode } = shown;
    const mayEnter = episode.checkpoints.length > 0;
    page.title = `Episode of ${episode.task}`;
    showIfChanged(head, episode, () => drawHead(episode));
    showIfChanged(tools, [mayEnter, episode.endedAt], () => [
      mayEnter &&
        row(
          button('Find where the reward changed', startBlame, { class: 'primary' }),
          button('Correct the tests…', () => openCorrection(shown)),
        ),
    ]);
    showIfChanged(blamed, [blame, episode.grade?.correctedTaskId], () =>
      drawBlame(blame, episode, goTo, () => send('DELETE', `/coppice/v1${path}/blame`)),
    );
    showParts(story, partsOf(shown, blame?.result?.changes ?? []));
  };
  async function startBlame(): Promise<void> {
    blame = await post<Job<Blame>>(`${path}/blame`);
    draw();
  }

  const page: Page = {
    element: h('div', { class: 'reading' }, head, tools, blamed, story),
    title: 'Episode',
    async refresh() {
      const isFirst = !transcript;
      const now = JSON.stringify(await get<EpisodeView>(path));
      const isSame = now === seen;
      const asksOfBlame = isFirst || blame?.state === 'running';
      if (isSame && !asksOfBlame) return;
      if (!isSame) transcript = await get<Transcript>(`${path}/transcript`);
      if (asksOfBlame) blame = await findJob<Blame>(`${path}/blame`);
      seen = now;
      draw();
      const step = query.get('step');
      if (isFirst && step !== null) goTo(step);
    },
  };
  return page;
}
