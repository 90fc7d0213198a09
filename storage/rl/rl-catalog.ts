import { z } from 'zod';
import { sha256 } from '../../domain/keys.js';
import { idSchema } from '../../domain/fleet/machine.js';
import { unreadableRecords } from '../../domain/process/metrics.js';
import { type Story, toAtif } from '../../domain/rl/atif.js';
import { briefedInstruction, type Briefing, briefingSchema } from '../../domain/rl/briefing.js';
import { episodeViewSchema, observationSchema } from '../../domain/rl/episode.js';
import { correctionSchema, selectionSchema } from '../../domain/rl/inspection.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { Action, ActionSource, EpisodeRecord, Path, Prepared } from '../../domain/rl/messages.js';
import {
  type Result,
  resultSchema,
  type RolloutPlan,
  type RolloutView,
  rolloutViewSchema,
} from '../../domain/rl/rollout.js';
import { taskAt } from '../../domain/rl/subtasks.js';
import { episodeWorkflowId, rolloutWorkflowId } from '../../domain/temporal/names.js';
import { indexFolder, indexKey } from '../catalog/indexes.js';
import type { ObjectStore } from '../stores/object-store.js';
import { recordEvents, Records, UnreadableRecord } from '../stores/records.js';
import { Baselines } from './baselines.js';
import { Bundles } from './bundles.js';
import { KeptEpisodes } from './kept-episodes.js';
import { Scratch, scratchKey } from './scratch.js';
import { Tasks } from './tasks.js';
import { stepOfSnapshot } from './step-pins.js';
import { StepStore } from './step-store.js';
import { VerifierOutputs } from './verifier-outputs.js';

const episodeRecordSchema = z.object({
  view: episodeViewSchema,
  segments: z.array(z.object({ episodeId: idSchema, generation: z.int(), from: z.int(), nonce: idSchema })).readonly(),
  agent: z.object({ name: z.string(), model: z.string().optional(), exit: observationSchema.optional() }),
  promptId: z.string().optional(),
  briefingId: z.string().optional(),
});

/** Snapshots that the collector leaves alone for as long as a workflow is open. */
const holdSchema = z.object({
  workflowId: z.string(),
  snapshotIds: z.array(idSchema),
  prepared: z.custom<Prepared>().optional(),
});

/** What a regrading was asked to do. */
const regradeOrderSchema = z.object({
  createdAt: z.iso.datetime(),
  selection: selectionSchema.strip(),
  tests: correctionSchema.omit({ tasks: true }).strip(),
  /** Of the corrected tasks, each after its name. */
  taskIds: z.array(z.tuple([z.string(), z.string()])),
});

/** A hold has the id of its episode, and perhaps then of a sandbox; or of its rollout and then its group. */
export const possibleOwners = (id: string): string[] => [
  episodeWorkflowId(id.replace(/-\w+$/, '')),
  rolloutWorkflowId(id.replace(/g\d+$/, '')),
];

const removalSchema = z.object({ kind: z.enum(['rollout', 'episode']), id: idSchema });
export type Removal = z.infer<typeof removalSchema>;
export const removalIdOf = ({ kind, id }: Removal): string => `${kind}-${id}`;

export const branchesFolder = indexFolder('branches');
const branchKey = (parentId: string, episodeId: string): string => `${branchesFolder}${parentId}/${episodeId}`;

const hasActionShape = z.object({ calls: z.array(z.object({ id: z.string(), command: z.string().optional() })) });
const actionSchema = z.custom<Action>((value) => hasActionShape.safeParse(value).success);

export const pathOf = ({ segments, view }: EpisodeRecord): Path => ({ segments, length: view.nextIndex });

/** What episodes and rollouts keep in the object store. */
export class RlCatalog {
  readonly baselines: Baselines;
  readonly bundles: Bundles;
  readonly scratch: Scratch;
  readonly tasks: Tasks;
  readonly steps: StepStore;
  readonly verifierOutputs: VerifierOutputs;
  readonly holds: Records<z.infer<typeof holdSchema>>;
  /** Those that have ended. */
  readonly episodes: Records<EpisodeRecord>;
  /** As they were at their start, and then at their end. */
  readonly rollouts: Records<RolloutView>;
  /** By rollout, and then by the order in which groups finished. */
  readonly groups: Records<Result[]>;
  /** By rollout. Whoever starts another from one checks it. */
  readonly plans: Records<RolloutPlan>;
  /** By rollout, and then by their own id. */
  readonly regrades: Records<z.infer<typeof regradeOrderSchema>>;
  readonly kept: KeptEpisodes;
  /** Rollouts and episodes that have been removed, while any of their data is left. */
  readonly removals: Records<Removal>;
  readonly #prompts: Records<string>;
  readonly #briefings: Records<Briefing>;

  constructor(private readonly store: ObjectStore) {
    this.baselines = new Baselines(store);
    this.bundles = new Bundles(store);
    this.scratch = new Scratch(store);
    this.tasks = new Tasks(store, this.bundles);
    this.steps = new StepStore(store);
    this.verifierOutputs = new VerifierOutputs(store);
    this.holds = new Records(store, 'rl/holds/', holdSchema);
    this.episodes = new Records<EpisodeRecord>(store, 'rl/episodes/', episodeRecordSchema, ({ view }) =>
      view.rolloutId === null && view.parent ? [branchKey(view.parent.episodeId, view.episodeId)] : [],
    );
    this.rollouts = new Records(store, 'rl/rollouts/', rolloutViewSchema, ({ createdAt, rolloutId, team }) => [
      indexKey('rollouts', [Date.parse(createdAt), rolloutId], team),
    ]);
    this.groups = new Records(store, 'rl/groups/', z.array(resultSchema));
    this.plans = new Records(
      store,
      'rl/plans/',
      z.custom<RolloutPlan>((value) => value instanceof Object),
    );
    this.regrades = new Records(store, 'rl/regrades/', regradeOrderSchema);
    this.kept = new KeptEpisodes(store);
    this.removals = new Records(store, 'rl/removals/', removalSchema);
    this.#prompts = new Records(store, 'rl/prompts/', z.string());
    this.#briefings = new Records(store, 'rl/briefings/', briefingSchema);
  }

  async addBriefing(briefing: Briefing): Promise<string> {
    const id = sha256(JSON.stringify(briefing));
    await this.#briefings.update(id, (current) => current ?? briefing, { replaceDamaged: true });
    return id;
  }

  async #briefingOf(id: string | undefined): Promise<Briefing | undefined> {
    return id === undefined ? undefined : this.#briefings.get(id);
  }

  /** As a policy gets it. */
  async instructionOf(taskId: string, subtask: number | undefined, briefingId: string | undefined): Promise<string> {
    return briefedInstruction(taskAt(await this.tasks.get(taskId), subtask), await this.#briefingOf(briefingId));
  }

  async addPrompt(text: string): Promise<string> {
    await this.#prompts.update(sha256(text), (current) => current ?? text, { replaceDamaged: true });
    return sha256(text);
  }

  /**
   * Adds to the hold of the checkpoints that one sandbox's steps took, which keeps as many as an episode can list.
   * A host that the sandbox has left may still be adding older ones.
   */
  async holdSteps(episodeId: string, sandboxId: string, added: readonly string[]): Promise<void> {
    const withAdded = (held: readonly string[] = []) => ({
      workflowId: episodeWorkflowId(episodeId),
      snapshotIds: [...new Set([...held, ...added])]
        .sort((a, b) => stepOfSnapshot(a) - stepOfSnapshot(b))
        .slice(-rlLimits.checkpoints),
    });
    await this.holds.update(`${episodeId}-${sandboxId}`, (hold) => withAdded(hold?.snapshotIds), {
      replaceDamaged: true,
    });
  }

  /** Keeps the steps that a branch inherits from being removed with their episode. Its record does so too, once it has ended. */
  noteBranch(parentId: string, episodeId: string): Promise<void> {
    return this.store.put(branchKey(parentId, episodeId), Buffer.of());
  }

  /** The action itself if it is small enough for a history, and otherwise its name in the store. */
  async sourceOf(action: Action): Promise<ActionSource> {
    const data = Buffer.from(JSON.stringify(action));
    return data.length <= rlLimits.inlineActionBytes ? { action } : { actionId: await this.scratch.put(data) };
  }

  async readAction(actionId: string): Promise<Action> {
    const data = await this.scratch.read(actionId);
    try {
      return actionSchema.parse(JSON.parse(data.toString()));
    } catch {
      unreadableRecords.inc({ kind: 'rl/scratch/' });
      recordEvents.emit('unreadable', scratchKey(actionId));
      throw new UnreadableRecord(scratchKey(actionId), false);
    }
  }

  async putTrajectory(record: EpisodeRecord): Promise<void> {
    const trajectory = toAtif(await this.storyOf(record), 'compact');
    await this.store.put(`rl/trajectories/${record.view.episodeId}.json`, Buffer.from(JSON.stringify(trajectory)));
  }

  async storyOf(record: EpisodeRecord): Promise<Story & Pick<Briefing, 'tools'>> {
    const [task, turns, systemPrompt, briefing] = await Promise.all([
      this.tasks.get(record.view.taskId),
      this.steps.all(pathOf(record)),
      record.promptId === undefined ? undefined : this.#prompts.get(record.promptId),
      this.#briefingOf(record.briefingId),
    ]);
    const instructions = (record.view.subtasks ?? [{ fromStep: 0 }]).map(({ fromStep }, at) => ({
      fromStep,
      text: briefedInstruction(taskAt(task, at), briefing),
    }));
    return { record, instructions, metadata: task.metadata, turns, systemPrompt, tools: briefing?.tools };
  }
}
