/** Everything on the page is made by these. They take strings only as text, so nothing of a user's can become markup. */
export type Child = Node | string | number | null | undefined | false;
type Attributes = Readonly<Record<string, string | number>>;

function fill<Made extends Element>(element: Made, attributes: Attributes, children: readonly Child[]): Made {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  for (const child of children) {
    if (child !== null && child !== undefined && child !== false) {
      element.append(typeof child === 'number' ? String(child) : child);
    }
  }
  return element;
}

export const h = <Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
) => fill(document.createElement(tag), attributes, children);

export const svg = <Tag extends keyof SVGElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
) => fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);

export const link = (path: string, text: string) => h('a', { href: `#/${path}` }, text);

export const quiet = (...children: Child[]) => h('p', { class: 'quiet' }, ...children);

export const row = (...children: Child[]) => h('div', { class: 'row' }, ...children);

export const field = (label: string, input: HTMLElement, hint?: string) =>
  h('label', { class: 'field' }, h('span', {}, label), input, hint && h('small', { class: 'quiet' }, hint));

/** Each option is a value and its label. */
export function select(options: readonly (readonly [string, string])[], chosen = ''): HTMLSelectElement {
  const made = h('select', {}, ...options.map(([value, label]) => h('option', { value }, label)));
  made.value = chosen;
  return made;
}

/** It scrolls by itself where the window is too narrow. A heading may be a whole `th`. */
export function table(
  label: string,
  headings: readonly (string | HTMLTableCellElement)[],
  rows: readonly (readonly Child[])[],
  ifEmpty: string,
): HTMLElement {
  if (rows.length === 0) return quiet(ifEmpty);
  const head = h(
    'tr',
    {},
    ...headings.map((each) => (typeof each === 'string' ? h('th', { scope: 'col' }, each) : each)),
  );
  const body = h('tbody');
  for (const cells of rows) body.append(h('tr', {}, ...cells.map((cell) => h('td', {}, cell))));
  return h('div', { class: 'scrolls' }, h('table', { 'aria-label': label }, h('thead', {}, head), body));
}

export const facts = (pairs: readonly (readonly [string, Child])[]) =>
  h(
    'dl',
    {},
    ...pairs.flatMap(([name, value]) =>
      value === null || value === undefined || value === false || value === ''
        ? []
        : [h('dt', {}, name), h('dd', {}, value)],
    ),
  );

export const gauge = (value: number, max: number, unit = '') =>
  h(
    'span',
    { class: 'gauge' },
    h('progress', { value, max: max || 1, 'aria-hidden': 'true' }),
    ` ${value.toLocaleString('en')} of ${max.toLocaleString('en')}${unit}`,
  );

/** Its colour only repeats what its text says. */
export const badge = (text: string, tone: 'good' | 'bad' | 'warn' | 'busy' | 'plain') =>
  h('span', { class: `badge ${tone}` }, text);

export function replace(place: Element, ...children: Child[]): void {
  place.replaceChildren();
  fill(place, {}, children);
}

const shown = new WeakMap<Element, string>();

const identityOf = (element: Element): string =>
  `${element.tagName} ${element.getAttribute('data-key') ?? element.getAttribute('href') ?? element.textContent}`;

/** Redraws only if the data has changed, so that a poll takes away no selection and no click. The focus stays, or near. */
export function showIfChanged(place: Element, data: unknown, draw: () => Child[]): void {
  const text = JSON.stringify(data ?? null);
  if (shown.get(place) === text) return;
  shown.set(place, text);
  const controls = () => [...place.querySelectorAll<HTMLElement>('a, button, summary, [tabindex]')];
  const scrollers = () => [...place.querySelectorAll('.scrolls')];
  const offsets = scrollers().map(({ scrollLeft }) => scrollLeft);
  const before = controls();
  const focused = before.find((control) => control === document.activeElement);
  replace(place, ...draw());
  for (const [at, scroller] of scrollers().entries()) scroller.scrollLeft = offsets[at] ?? 0;
  if (!focused) return;
  const after = controls();
  const heir = after.find((control) => identityOf(control) === identityOf(focused));
  // Not the button that took its place, which might be Kill.
  if (!heir) place.setAttribute('tabindex', '-1');
  (heir ?? (place as HTMLElement)).focus({ preventScroll: true });
}

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

/** Of what the user has just done. It goes in the dialog if one is open. */
export function showProblem(error?: unknown): void {
  const banner = document.querySelector<HTMLElement>('dialog[open] .problem') ?? document.getElementById('problem');
  if (!banner) return;
  banner.hidden = error === undefined;
  banner.textContent = error === undefined ? '' : messageOf(error);
}

/** While `act` runs it says `busyLabel`, and takes no press. Not `disabled`, which would lose the focus. */
export function button(label: string, act: () => unknown, attributes: Attributes & { busyLabel?: string } = {}) {
  const { busyLabel = label, ...rest } = attributes;
  const made = h('button', { type: 'button', 'data-key': label, ...rest }, label);
  const setBusy = (isBusy: boolean): void => {
    made.ariaDisabled = String(isBusy);
    made.textContent = isBusy ? busyLabel : label;
  };
  made.addEventListener('click', () => {
    if (made.ariaDisabled === 'true') return;
    setBusy(true);
    showProblem();
    void Promise.resolve()
      .then(act)
      .catch(showProblem)
      .finally(() => setBusy(false));
  });
  return made;
}

export interface Dialog {
  readonly body: HTMLElement;
  /** Aborted when it closes. */
  readonly closed: AbortSignal;
  readonly close: () => void;
}

export function openDialog(title: string, size: 'narrow' | 'wide' | 'beside' = 'narrow'): Dialog {
  const opener = document.activeElement;
  const closing = new AbortController();
  const body = h('div', { class: 'body' });
  const close = (): void => dialog.close();
  const dialog: HTMLDialogElement = h(
    'dialog',
    { class: size, 'aria-label': title },
    h('div', { class: 'row title' }, h('h2', {}, title), button('Close', close)),
    h('p', { class: 'problem', role: 'alert', hidden: '' }),
    body,
  );
  dialog.addEventListener('close', () => {
    closing.abort();
    dialog.remove();
    if (!opener || opener.isConnected) return;
    [...document.querySelectorAll('button')].find((each) => identityOf(each) === identityOf(opener))?.focus();
  });
  document.body.append(dialog);
  dialog.showModal();
  return { body, closed: closing.signal, close };
}

/** A page is made once, and refreshed for as long as it is shown. */
export interface Page {
  readonly element: HTMLElement;
  /** For the tab. */
  title: string;
  refresh(): Promise<void>;
}
