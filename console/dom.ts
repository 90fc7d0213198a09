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

export function table(headings: readonly string[], rows: readonly (readonly Child[])[], ifEmpty: string): HTMLElement {
  if (rows.length === 0) return h('p', { class: 'quiet' }, ifEmpty);
  const body = h('tbody');
  for (const row of rows) body.append(h('tr', {}, ...row.map((cell) => h('td', {}, cell))));
  return h('table', {}, h('thead', {}, h('tr', {}, ...headings.map((heading) => h('th', {}, heading)))), body);
}

export const facts = (pairs: readonly (readonly [string, Child])[]) =>
  h(
    'dl',
    {},
    ...pairs.flatMap(([name, value]) =>
      value === null || value === undefined ? [] : [h('dt', {}, name), h('dd', {}, value)],
    ),
  );

export const gauge = (value: number, max: number, unit = '') =>
  h('span', {}, h('progress', { value, max: max || 1 }), ` ${value} / ${max}${unit}`);

export const rounded = (value: number | null | undefined): string =>
  typeof value === 'number' ? String(Number(value.toFixed(3))) : '–';

const shown = new WeakMap<Element, string>();

/** Redraws only if the data has changed, so that a poll takes away no selection and no click. */
export function showIfChanged(place: Element, data: unknown, draw: () => Child[]): void {
  const text = JSON.stringify(data);
  if (shown.get(place) === text) return;
  shown.set(place, text);
  place.replaceChildren();
  fill(place, {}, draw());
}

export function showProblem(error?: unknown): void {
  const banner = document.getElementById('problem');
  if (!banner) return;
  banner.hidden = error === undefined;
  banner.textContent = error instanceof Error ? error.message : '';
}

export function button(label: string, act: () => unknown): HTMLButtonElement {
  const made = h('button', { type: 'button' }, label);
  made.addEventListener('click', () => {
    made.disabled = true;
    showProblem();
    void Promise.resolve()
      .then(act)
      .catch(showProblem)
      .finally(() => {
        made.disabled = false;
      });
  });
  return made;
}

/** A page is made once, and refreshed for as long as it is shown. */
export interface Page {
  readonly element: HTMLElement;
  refresh(): Promise<void>;
}
