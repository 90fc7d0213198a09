/** Image names as Docker reads them, and the operator's map of them. */
import { CoppiceError } from '../errors.js';

export interface ImageName {
  readonly registry: string;
  readonly path: string;
  readonly tag?: string;
  readonly digest?: string;
}

export type ImageLocation =
  | { readonly kind: 'registry'; readonly image: ImageName; readonly isPlainHttp: boolean; readonly isMapped: boolean }
  /** As skopeo names it, such as `oci:/srv/images:tag`. */
  | { readonly kind: 'local'; readonly reference: string }
  | { readonly kind: 'template'; readonly name: string };

const registryPattern = /^(?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-f:]+\])(?::\d{1,5})?$/;
const componentPattern = /^[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*$/;
const namePattern = /^([^@]+?)(?::(\w[\w.-]{0,127}))?(?:@(sha256:[0-9a-f]{64}))?$/;
const loopbackPattern = /^(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?$/;
const localPattern = /^(oci|oci-archive|docker-archive):\//;

export function parseImageName(text: string): ImageName {
  const [, name = '', tag, digest] = (text.length <= 512 && namePattern.exec(text)) || [];
  const parts = name.split('/');
  const hasRegistry = parts.length > 1 && /[.:]|^localhost$/.test(parts[0] ?? '');
  const given = hasRegistry ? (parts.shift() ?? '') : 'docker.io';
  if (!registryPattern.test(given) || !parts.every((part) => componentPattern.test(part))) {
    const rule = 'it must look like [registry/]name[:tag][@sha256:digest]; `coppice template pull` sends a local one';
    throw new CoppiceError('BadRequest', `Invalid image name '${text.slice(0, 200)}': ${rule}`);
  }
  const registry = given === 'index.docker.io' ? 'docker.io' : given;
  if (registry === 'docker.io' && parts.length === 1) parts.unshift('library');
  return { registry, path: parts.join('/'), tag: tag ?? (digest ? undefined : 'latest'), digest };
}

export const fullNameOf = ({ registry, path, tag, digest }: ImageName): string =>
  `${registry}/${path}${digest ? `@${digest}` : `:${tag ?? 'latest'}`}`;

function locationOfTarget(target: string): ImageLocation {
  if (localPattern.test(target)) return { kind: 'local', reference: target };
  if (target.startsWith('template:')) return { kind: 'template', name: target.slice('template:'.length) };
  const image = parseImageName(target.replace(/^https?:\/\//, ''));
  const isPlainHttp = target.startsWith('http://') || loopbackPattern.test(image.registry);
  return { kind: 'registry', image, isPlainHttp, isMapped: true };
}

/** What a `*` stood for, or undefined if the pattern does not match. */
function match(pattern: string, image: ImageName): string | undefined {
  const name = fullNameOf(image);
  if (pattern.endsWith('*')) return name.startsWith(pattern.slice(0, -1)) ? name.slice(pattern.length - 1) : undefined;
  const wanted = parseImageName(pattern);
  const anyTag = !/[:@][^/]*$/.test(pattern);
  return fullNameOf(anyTag ? { ...image, tag: 'latest', digest: undefined } : image) === fullNameOf(wanted)
    ? ''
    : undefined;
}

/** Lets a Dockerfile start from `base`, under a name that no registry elsewhere can have. */
const builtInRule = 'localhost/coppice/base=template:base';

/** Rules are `pattern=target`, parted by commas or white space. The first that matches wins. */
export class ImageMap {
  readonly #rules: { pattern: string; target: string }[];

  constructor(text = '') {
    this.#rules = (`${text} ${builtInRule}`.match(/[^\s,]+/g) ?? []).map((rule) => {
      const [, pattern = '', target = ''] = /^([^=*]*\*?)=(.+)$/.exec(rule) ?? [];
      try {
        match(pattern, parseImageName('x'));
        locationOfTarget(pattern.endsWith('*') ? target.replace('*', 'x') : target);
      } catch {
        const form = 'pattern=target, where a pattern is an image or a prefix and *, and a path is absolute';
        throw new CoppiceError('BadRequest', `Bad setting. COPPICE_IMAGE_MAP: '${rule}' is not ${form}`);
      }
      return { pattern, target };
    });
  }

  /** A valid name has no `..` and no leading slash, so what a `*` stands for cannot leave its target's folder. */
  locate(name: string): ImageLocation {
    const image = parseImageName(name);
    for (const { pattern, target } of this.#rules) {
      const rest = match(pattern, image);
      if (rest !== undefined) return locationOfTarget(target.replace('*', () => rest));
    }
    return { kind: 'registry', image, isPlainHttp: loopbackPattern.test(image.registry), isMapped: false };
  }
}
