/** What policies are given, and what they give back. */
import type { Decision } from './decision.js';
import type { StepResult } from './episode.js';
import type { Position } from './messages.js';

/** One use of a tool. A malformed one has nothing to run, and is answered with its `fault`. */
export interface ToolCall {
  readonly id: string;
  readonly name: string;
  /** As the model wrote them. */
  readonly arguments?: string;
  readonly command?: string;
  readonly fault?: string;
  /** In place of a command. */
  readonly mcp?: { readonly server: string; readonly tool: string };
  /** The chat server could not parse it, and `arguments` is what the server said. */
  readonly isGarbled?: boolean;
  /** Fields of the server's own, such as a thought signature, which go back with the call. */
  readonly extras?: Fields;
  readonly functionExtras?: Fields;
}

export type Fields = Readonly<Record<string, unknown>>;

/** What a chat server gets back with a message. No trajectory shows it. */
export interface Echo {
  readonly extras: Fields;
  /** The names under which the reasoning came. */
  readonly reasoningFields: readonly string[];
  /** The content, if it was a list with more than text in it. */
  readonly parts?: readonly unknown[];
}

export interface Action extends Omit<Decision, 'command'> {
  readonly calls: readonly ToolCall[];
  /** Those of a reply that was cut off. */
  readonly unrunCalls?: readonly ToolCall[];
  readonly usage?: { readonly promptTokens?: number; readonly completionTokens?: number };
  readonly echo?: Echo;
  /** Of a turn that a host took by itself, so that a repeat still counts it against the agent's time. */
  readonly thinkingMs?: number;
  /**
   * Of an agent in the guest: the messages that it sent, in OpenAI's form. They are the first `shared` of its last call's
   * messages and reply, and then `added`. Such a step has no observations, since the next call holds them.
   */
  readonly conversation?: { readonly shared: number; readonly added: readonly Fields[] };
}

export type ActionSource =
  | { readonly action: Action }
  /** Of one that is waiting in the store. */
  | { readonly actionId: string }
  /** Not checked yet. */
  | { readonly decision: unknown }
  | { readonly solution: true };

/** The argument of a user's policy activity. */
export interface PolicyInput extends Position {
  readonly episodeId: string;
  readonly task: string;
  /** The name of the one under way, if the task has any. `instruction` and `history` are that one's. */
  readonly subtask?: string;
  readonly instruction: string;
  /** The latest steps that fit in 256 KiB, oldest first. The whole of it is at `trajectory`. */
  readonly history: readonly (StepResult & { readonly message?: string })[];
  readonly trajectory: string;
}

export interface ModelTurn {
  readonly source?: ActionSource;
  readonly thinkingMs: number;
  readonly ending?: 'truncated' | 'agent_timeout';
  /** What the user should hear of at once, such as a server that gives no token ids. */
  readonly warning?: string;
}
