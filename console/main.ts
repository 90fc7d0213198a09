import { h, type Page, showProblem } from './dom.js';
import { hostsPage } from './hosts.js';
import { episodePage, rolloutPage, rolloutsPage } from './rollouts.js';
import { apiKey, loadInfo, Unauthorized } from './server.js';
import { treePage, treesPage } from './trees.js';

const refreshMs = 1500;
const pages = new Map<string, (id: string) => Page>(
  Object.entries({
    hosts: hostsPage,
    tree: treePage,
    rollouts: rolloutsPage,
    rollout: rolloutPage,
    episode: episodePage,
  }),
);
const main = document.querySelector('main');
const signOut = document.getElementById('sign-out');

function signInForm(): HTMLElement {
  const input = h('input', {
    type: 'password',
    size: 48,
    required: '',
    pattern: '\\s*[!-~]+\\s*',
    'aria-label': 'API key',
  });
  const form = h(
    'form',
    {},
    h('h1', {}, 'API key'),
    h('p', {}, '`coppice env` prints it.'),
    input,
    ' ',
    h('button', {}, 'Open'),
  );
  form.addEventListener('submit', (event) => {
    event.preventDefault();
    apiKey.set(input.value.trim());
    show();
  });
  return form;
}

/** Waits for each refresh before the next, so a slow server gets no pile of them. */
async function keepFresh(page: Page): Promise<void> {
  let hasFailed = false;
  while (page.element.isConnected) {
    if (!document.hidden) {
      try {
        await loadInfo();
        await page.refresh();
        if (hasFailed) showProblem();
        hasFailed = false;
      } catch (error) {
        if (!main?.contains(page.element)) return;
        if (error instanceof Unauthorized) forgetKey();
        showProblem(error);
        hasFailed = true;
      }
    }
    await new Promise((resolve) => setTimeout(resolve, refreshMs));
  }
}

function show(): void {
  const hasKey = apiKey.get() !== null;
  showProblem();
  if (signOut) signOut.hidden = !hasKey;
  const [, name = '', id = ''] = /^#\/(\w+)(?:\/([a-z0-9]+))?$/.exec(location.hash) ?? [];
  const page = hasKey ? (pages.get(name) ?? treesPage)(id) : undefined;
  main?.replaceChildren(page?.element ?? signInForm());
  if (page) void keepFresh(page);
}

function forgetKey(): void {
  apiKey.forget();
  show();
}

signOut?.addEventListener('click', forgetKey);
addEventListener('hashchange', show);
show();
