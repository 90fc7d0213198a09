/** The part of Dockerfiles that Coppice's own steps build as Docker does. docs/dockerfiles.md states it. */
import { buildLimits } from '../../domain/templates/limits.js';
import type { StepType } from '../../domain/templates/build.js';
import { type BuildArguments, globalArgumentsOf } from './images.js';
import { type Dockerfile, type Instruction, jsonList, wordsOf } from './instructions.js';

/** Says what is outside that part. */
export class NotQuick extends Error {}

export interface QuickStep {
  readonly type: StepType;
  readonly args: readonly string[];
  /** Of a COPY, whose `args` are its destination, owner and mode. */
  readonly sources?: readonly string[];
}

export interface QuickBuild {
  readonly steps: QuickStep[];
  readonly runSettings: { entrypoint?: string[]; cmd?: string[]; volumes?: string[] };
}

/** They change no file and no variable. A task's HEALTHCHECK does count, and is left to BuildKit. */
export const meaningless = new Set(['EXPOSE', 'LABEL', 'MAINTAINER', 'STOPSIGNAL', 'HEALTHCHECK']);
const knownFlags: Readonly<Record<string, RegExp>> = {
  FROM: /^platform=linux\/amd64$/,
  COPY: /^(chmod=0?[0-7]{3}|chown=[^'"\\]+)$/,
  HEALTHCHECK: /^/,
};
/** BuildKit gives these to RUN with no ARG, and in both letter cases. */
const proxyArgument = /^(https?|ftp|no|all)_proxy$/i;

const reference = String.raw`\$[A-Za-z_]\w*(?![\p{L}\p{N}_])|\$\{[A-Za-z_]\w*(?::[-+][\w./:-]*)?\}`;
const plainWords = new RegExp(String.raw`^(?:[^'"\\$]|${reference}|"(?:[^"\\$]|${reference})*"|'[^'\\]*')*$`, 'u');

const literal = (text: string): string => text.replaceAll('$', '\\$');

/** Takes quotes off. Variables stay for the host, which knows the image's; `\$` is a plain dollar. */
function unquote(text: string): string {
  if (!plainWords.test(text) || /[^\S ]/.test(text)) throw new NotQuick('an escape, a tab or this use of $');
  return text.replace(/'([^']*)'|"([^"]*)"|[^'"]+/g, (bare, single?: string, double?: string) =>
    single === undefined ? (double ?? bare).replace(/\$(\w+)/g, '${$1}') : literal(single),
  );
}

function pairOf(word: string): [name: string, value: string | undefined] {
  const [, name, value] = /^([A-Za-z_][\w.]*)(?:=(.*))?$/s.exec(word) ?? [];
  if (name === undefined) throw new NotQuick('this name');
  return [name, value === undefined ? undefined : unquote(value)];
}

function environmentOf(text: string): string[] {
  const [, name, value] = /^([^\s=]+) +(.*)$/s.exec(text) ?? [];
  const pairs = (name === undefined ? wordsOf(text) : [`${name}=${value ?? ''}`]).flatMap(pairOf);
  if (!pairs.every((part) => part !== undefined)) throw new NotQuick('a name with no value');
  return pairs;
}

function copyOf({ text, flags }: Instruction): QuickStep {
  const sources = jsonList(text) ?? text.split(/[ \t]+/);
  const destination = sources.pop();
  if (destination === undefined || sources.length === 0) throw new NotQuick('a COPY with no source');
  if (sources.some((source) => /['"\\$?[]|\*\*|(^|\/)\.\.(\/|$)|\*.*\//.test(source)) || /['"]/.test(destination)) {
    throw new NotQuick('this kind of path');
  }
  const { chown = '', chmod = '' } = Object.fromEntries(flags);
  return { type: 'COPY', args: [unquote(destination), unquote(chown), chmod], sources };
}

function volumesOf(text: string): string[] {
  const paths = jsonList(text) ?? text.split(/[ \t]+/);
  if (paths.length === 0 || !paths.every((path) => /^\/[\w./-]+$/.test(path))) throw new NotQuick('this kind of path');
  return paths;
}

/** A list in JSON runs as it is, and all else through `sh`. */
function commandOf(text: string): string[] {
  const list = jsonList(text);
  if (!list && /^\[.*\]/s.test(text) && !text.startsWith('[ ')) throw new NotQuick('a list that is not plain JSON');
  return list ?? ['/bin/sh', '-c', text];
}

class Reader implements QuickBuild {
  readonly steps: QuickStep[] = [];
  readonly runSettings: QuickBuild['runSettings'] = {};
  #hasStage = false;

  constructor(
    private readonly given: BuildArguments,
    private readonly globals: BuildArguments,
  ) {}

  #argument(text: string): void {
    if (wordsOf(text).length > 1) throw new NotQuick('several names in one ARG');
    const [name, fallback] = pairOf(text);
    // `globalArgumentsOf` does not tell one kind of quote from the other.
    if (!this.#hasStage && /['"]/.test(text) && /\$|'.*"|".*'/.test(text)) throw new NotQuick('these quotes');
    if (name.startsWith('BUILDKIT_') || name === 'SOURCE_DATE_EPOCH') throw new NotQuick(name);
    const known = this.given[name] ?? (fallback === undefined ? this.globals[name] : undefined);
    if (known?.includes('\\')) throw new NotQuick('a value with a backslash');
    const value = known === undefined ? fallback : literal(known);
    if (this.#hasStage && value !== undefined) this.steps.push({ type: 'ARG', args: [name, value] });
  }

  read(instruction: Instruction): void {
    const { keyword, flags, text, hasHereDocument } = instruction;
    const unknown = flags.find((flag) => !knownFlags[keyword]?.test(flag.join('=')));
    if (unknown) throw new NotQuick(`--${unknown[0]}`);
    if (hasHereDocument) throw new NotQuick('a here-document');
    if (text === '' || text.includes('\0')) throw new NotQuick('no arguments, or a NUL byte');
    if (!this.#hasStage && keyword !== 'FROM' && keyword !== 'ARG') throw new NotQuick('an instruction before FROM');
    if (meaningless.has(keyword)) return;
    switch (keyword) {
      case 'FROM':
        if (this.#hasStage) throw new NotQuick('a second stage');
        if (!/^\S+(\s+as\s+[a-z][\w.-]*)?$/i.test(text)) throw new NotQuick('this form');
        this.#hasStage = true;
        return;
      case 'ARG':
        return this.#argument(text);
      case 'ENV':
        this.steps.push({ type: 'ENV', args: environmentOf(text) });
        return;
      case 'RUN':
        if (!commandOf(text)[0]) throw new NotQuick('an empty list');
        this.steps.push({ type: 'RUN', args: commandOf(text) });
        return;
      case 'WORKDIR':
      case 'USER':
        this.steps.push({ type: keyword, args: [unquote(text)] });
        return;
      case 'COPY':
        this.steps.push(copyOf(instruction));
        return;
      case 'VOLUME':
        this.runSettings.volumes ??= [];
        this.runSettings.volumes.push(...volumesOf(text));
        return;
      case 'CMD':
      case 'ENTRYPOINT':
        this.runSettings[keyword === 'CMD' ? 'cmd' : 'entrypoint'] = commandOf(text);
        return;
      default:
        throw new NotQuick('this instruction');
    }
  }
}

export function readQuickBuild(dockerfile: Dockerfile, given: BuildArguments): QuickBuild {
  const { content } = dockerfile;
  if (dockerfile.directives.has('escape') || dockerfile.directives.has('syntax')) {
    throw new NotQuick('a parser directive');
  }
  if (Object.keys(given).some((name) => proxyArgument.test(name))) throw new NotQuick('a proxy as a build argument');
  // Whether this continues a line depends on BuildKit's release.
  if (/\\\\[ \t]*$/m.test(content)) throw new NotQuick('a line that ends in two backslashes');
  if (Buffer.byteLength(content) > buildLimits.argumentBytes) throw new NotQuick('a Dockerfile of this size');
  const reader = new Reader(given, globalArgumentsOf(dockerfile, given));
  for (const instruction of dockerfile.instructions) {
    try {
      reader.read(instruction);
    } catch (error) {
      if (!(error instanceof NotQuick)) throw error;
      throw new NotQuick(`line ${instruction.line}, ${instruction.keyword}: ${error.message}`);
    }
  }
  if (reader.steps.length > buildLimits.steps) throw new NotQuick(`more than ${buildLimits.steps} steps`);
  return { steps: reader.steps, runSettings: reader.runSettings };
}
