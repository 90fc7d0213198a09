import { type Address, readAddress } from './address.js';
import { branchesPage } from './branches.js';
import { comparePage } from './compare.js';
import { field, h, messageOf, type Page, quiet, showProblem } from './dom.js';
import { episodesPage } from './episode-table.js';
import { episodePage } from './episode.js';
import { hostsPage } from './hosts.js';
import { rolloutPage, rolloutsPage } from './rollouts.js';
import { apiKey, Forbidden, loadInfo, NotFound, Unauthorized } from './server.js';
import { treePage, treesPage } from './trees.js';
import { advanceTimes, spanText } from './wording.js';

const refreshMs = 1500;
/** A refresh that takes longer has stalled. */
const stallMs = 4000;

/** Each with the link of the header that it belongs under. */
const pages = new Map<string, readonly [(address: Address) => Page, string]>([
  ['tree', [treePage, 'trees']],
  ['hosts', [hostsPage, 'hosts']],
  ['rollouts', [rolloutsPage, 'rollouts']],
  ['rollout', [rolloutPage, 'rollouts']],
  ['compare', [comparePage, 'rollouts']],
  ['episodes', [episodesPage, 'episodes']],
  ['episode', [episodePage, 'episodes']],
  ['branches', [branchesPage, 'episodes']],
]);
const main = document.querySelector('main');
const signOut = document.getElementById('sign-out');
const staleBanner = document.getElementById('stale');

/** Of the page that is shown. */
let freshness: { freshAt?: number; askedAt?: number; failure?: unknown } = {};

function stalenessText(): string {
  const { freshAt, askedAt = Infinity, failure } = freshness;
  const waitedMs = Date.now() - askedAt;
  if (failure === undefined && waitedMs < stallMs) return '';
  const cause = failure === undefined ? `No answer for ${spanText(waitedMs)}` : messageOf(failure).replace(/\.$/, '');
  return freshAt === undefined ? `${cause}.` : `What you see is ${spanText(Date.now() - freshAt)} old. ${cause}.`;
}

function showStaleness(): void {
  if (!staleBanner) return;
  staleBanner.textContent = stalenessText();
  staleBanner.hidden = staleBanner.textContent === '';
}

function signInForm(): HTMLElement {
  const input = h('input', { type: 'password', required: '', autocomplete: 'off', pattern: '\\s*[!-~]+\\s*' });
  const form = h(
    'form',
    { class: 'sign-in' },
    h('h1', {}, 'Open the console'),
    field('API key', input),
    quiet(h('code', {}, 'coppice env'), ' prints it. It is kept only for this tab.'),
    h('button', { class: 'primary' }, 'Open'),
  );
  form.addEventListener('submit', (event) => {
    event.preventDefault();
    apiKey.set(input.value.trim());
    show();
  });
  return form;
}

/** Waits for each refresh before the next, so a slow server gets no pile of them. */
async function keepFresh(page: Page, loading: HTMLElement): Promise<void> {
  const own: typeof freshness = {};
  freshness = own;
  const isShown = (): boolean => page.element.isConnected;
  while (isShown()) {
    if (!document.hidden || own.freshAt === undefined) {
      own.askedAt = Date.now();
      try {
        await loadInfo();
        await page.refresh();
        Object.assign(own, { freshAt: own.askedAt, failure: undefined });
      } catch (error) {
        own.failure = error;
      }
      own.askedAt = undefined;
      if (!isShown()) return;
      if (own.failure instanceof Unauthorized) {
        forgetKey();
        return showProblem(own.failure);
      }
      if (own.failure === undefined || own.failure instanceof NotFound || own.failure instanceof Forbidden) {
        loading.remove();
      }
      document.title = `${page.title} · Coppice`;
      showStaleness();
    }
    await new Promise((resolve) => setTimeout(resolve, refreshMs));
  }
}

function show(): void {
  const hasKey = apiKey.get() !== null;
  const address = readAddress();
  const [makePage, section] = pages.get(address.name) ?? [treesPage, 'trees'];
  for (const dialog of document.querySelectorAll('dialog')) dialog.close();
  for (const each of document.querySelectorAll('nav a')) {
    each.ariaCurrent = hasKey && each.getAttribute('href') === `#/${section}` ? 'page' : null;
  }
  freshness = {};
  showProblem();
  showStaleness();
  if (signOut) signOut.hidden = !hasKey;
  const page = hasKey ? makePage(address) : undefined;
  const loading = quiet('Loading…');
  document.title = `${page?.title ?? 'API key'} · Coppice`;
  main?.replaceChildren(...(page ? [page.element, loading] : [signInForm()]));
  (page ? main : main?.querySelector('input'))?.focus({ preventScroll: true });
  scrollTo(0, 0);
  if (page) void keepFresh(page, loading);
}

function forgetKey(): void {
  apiKey.forget();
  show();
}

signOut?.addEventListener('click', forgetKey);
addEventListener('hashchange', show);
setInterval(() => {
  showStaleness();
  advanceTimes();
}, 1000);
show();
