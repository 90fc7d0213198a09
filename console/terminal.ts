import type { EpisodeFork } from '../domain/rl/inspection.js';
import { h, openDialog, quiet, replace, showProblem } from './dom.js';
import { Envd, fromBase64, toBase64 } from './envd.js';
import { call, post } from './server.js';
import type { Terminal } from './xterm.js';

/** The fork ends by itself this long after its page has gone without a word. */
const timeoutSeconds = 300;

const ignore = (): undefined => undefined;

async function showTerminal(place: HTMLElement, closed: AbortSignal): Promise<Terminal> {
  const [{ Terminal }, { FitAddon }] = await Promise.all([import('./xterm.js'), import('./xterm-fit.js')]);
  // A guest's link leads nowhere.
  const terminal = new Terminal({ fontSize: 13, screenReaderMode: true, linkHandler: { activate: ignore } });
  const fitter = new FitAddon();
  const resizes = new ResizeObserver(() => fitter.fit());
  terminal.loadAddon(fitter);
  terminal.open(place);
  // Tab and Escape are the shell's, so this is the keyboard's way out.
  terminal.attachCustomKeyEventHandler(({ key, shiftKey }) => !(key === 'Tab' && shiftKey));
  fitter.fit();
  resizes.observe(place);
  closed.addEventListener('abort', () => {
    resizes.disconnect();
    terminal.dispose();
  });
  return terminal;
}

function keepWhileOpen({ sandboxId }: EpisodeFork, closed: AbortSignal): () => void {
  const path = `/sandboxes/${sandboxId}`;
  const renew = () => void call('POST', `${path}/refreshes`, { duration: timeoutSeconds }).catch(ignore);
  const renewing = setInterval(renew, (1000 * timeoutSeconds) / 4);
  const kill = (): void => {
    clearInterval(renewing);
    call('DELETE', path).catch(ignore);
  };
  addEventListener('pagehide', kill, { signal: closed });
  return kill;
}

/** Returns when the shell has ended. */
async function runShell(fork: EpisodeFork, terminal: Terminal, closed: AbortSignal): Promise<void> {
  const envd = new Envd(fork, closed);
  const pty = () => ({ size: { cols: terminal.cols, rows: terminal.rows } });
  let sending = Promise.resolve();
  const attach = (process: { pid: number }): void => {
    // One after the other, or keys could change places.
    const send = (method: 'SendInput' | 'Update', request: () => object): void => {
      sending = sending.then(() => envd.send(method, { process, ...request() })).catch(ignore);
    };
    // Those that are typed during one request go together in the next.
    const typed: string[] = [];
    const takeTyped = () => ({ input: { pty: toBase64(new TextEncoder().encode(typed.splice(0).join(''))) } });
    terminal.onData((keys) => {
      if (typed.push(keys) === 1) send('SendInput', takeTyped);
    });
    terminal.onResize(() => send('Update', () => ({ pty: pty() })));
    terminal.focus();
  };
  const process = { cmd: '/bin/bash', args: ['--rcfile', fork.rcFile, '-i'], envs: { TERM: 'xterm-256color' } };
  for await (const { start, data } of envd.start({ process, pty: pty() })) {
    if (start) attach(start);
    // Waited for, so that a guest that floods is slowed down.
    await new Promise<void>((resolve) => terminal.write(fromBase64(data?.pty ?? ''), resolve));
  }
}

export async function openTerminal(episodeId: string, step: number): Promise<void> {
  const { body, closed, close } = openDialog(
    step === 0 ? 'Terminal after the set-up' : `Terminal after step ${step}`,
    'beside',
  );
  const screen = h('div', { class: 'screen' });
  const status = h('span', { role: 'status' }, 'Forking the guest…');
  replace(body, quiet(status), screen);
  try {
    const [fork, terminal] = await Promise.all([
      post<EpisodeFork>(`/episodes/${episodeId}/fork`, { step, timeoutSeconds }, closed),
      showTerminal(screen, closed),
    ]);
    const kill = keepWhileOpen(fork, closed);
    status.textContent = 'A throwaway fork. Shift+Tab leaves the terminal, and “exit” closes it.';
    await runShell(fork, terminal, closed).finally(kill);
    close();
  } catch (error) {
    if (closed.aborted) return;
    status.textContent = '';
    showProblem(error);
  }
}
