import { chromium } from 'playwright-core';
import { findOnPath } from '../../dist/host/find-on-path.js';

export const withoutChromium = findOnPath('chromium') ? false : 'SKIPPED: chromium is not on PATH.';

/** A page, and the errors that its scripts have thrown. */
export async function openPage(t) {
  const args = ['--disable-background-networking', '--disable-component-update', '--disable-quic', '--no-proxy-server'];
  const browser = await chromium.launch({ executablePath: findOnPath('chromium'), args });
  t.after(() => browser.close());
  const page = await browser.newPage({ viewport: { width: 1360, height: 640 } });
  const errors = [];
  page.on('pageerror', (error) => errors.push(error.message));
  page.setDefaultTimeout(60_000);
  return { page, errors };
}
