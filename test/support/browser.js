import assert from 'node:assert/strict';
import { join } from 'node:path';
import { chromium } from 'playwright-core';
import { findOnPath } from '../../dist/host/find-on-path.js';

export const withoutChromium = findOnPath('chromium') ? false : 'SKIPPED: chromium is not on PATH.';

const maxTabs = 300;

/** A page, and the errors that its scripts have thrown. */
export async function openPage(t, width = 1280, colorScheme = 'light') {
  const args = ['--disable-background-networking', '--disable-component-update', '--disable-quic', '--no-proxy-server'];
  const browser = await chromium.launch({ executablePath: findOnPath('chromium'), args });
  t.after(() => browser.close());
  const page = await browser.newPage({ viewport: { width, height: 800 }, colorScheme });
  const errors = [];
  page.on('pageerror', (error) => errors.push(error.message));
  page.on('console', (message) => /Content Security Policy/.test(message.text()) && errors.push(message.text()));
  page.setDefaultTimeout(90_000);
  return { page, errors };
}

/** The console, signed in, with helpers that use only the keyboard. The test fails if a script of the page does. */
export async function openConsole(t, cluster, path, width, colorScheme) {
  const { page, errors } = await openPage(t, width, colorScheme);
  t.after(() => assert.deepEqual(errors, []));
  await page.goto(`${cluster.url}/#/${path}`);
  await page.getByLabel('API key').waitFor();
  await page.keyboard.type(`${cluster.options.apiKey}\n`);

  async function tabTo(target) {
    await target.waitFor();
    for (let tabs = 0; !(await target.evaluate((element) => element.matches(':focus'))); tabs++) {
      assert.ok(tabs < maxTabs, `Tab never reaches ${target}`);
      await page.keyboard.press('Tab');
    }
  }
  async function press(role, name) {
    await tabTo(page.getByRole(role, { name, exact: true }));
    await page.keyboard.press('Enter');
  }
  /** Fails if the page is wider than its window. With TEST_SCREENSHOTS set to a folder, it leaves a picture there. */
  async function look(name) {
    const { width: windowWidth } = page.viewportSize();
    if (process.env.TEST_SCREENSHOTS) {
      const fullPage = (await page.locator('dialog').count()) === 0;
      await page.screenshot({ path: join(process.env.TEST_SCREENSHOTS, `${name}-${windowWidth}.png`), fullPage });
    }
    for (const box of await page.locator('html, dialog').all()) {
      assert.equal(await box.evaluate((element) => element.scrollWidth - element.clientWidth), 0, `${name} overflows`);
    }
  }
  const sees = (text) => page.getByText(text).first().waitFor();
  const fact = (name) => page.locator(`dt:text-is("${name}") + dd`);
  return { page, tabTo, press, look, sees, fact };
}
