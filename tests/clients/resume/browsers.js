// Starts a browser on page.js, and runs clients in it.

import assert from 'node:assert/strict';
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readFileSync } from 'node:fs';
import { json } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { assertOnlyLoopback, chromiumPath, documented, eventually, scratchFolder, site } from '../stage.js';

/** @typedef {import('./trial.js').Report} Report */

const PAGE = `<!doctype html><meta charset="utf-8">
  <script>${documented('js', 'function openWithLastId')}</script>
  <script src="/node_modules/event-source-polyfill/src/eventsource.js"></script>
  <script src="/node_modules/htmx.org/dist/htmx.js"></script>
  <script src="/node_modules/htmx-ext-sse/sse.js"></script>
  <script src="/tests/clients/resume/page.js" type="module"></script><body>`;
const EXCHANGE_INTERVAL = 40;

/** @type {Record<string, (home: string) => Promise<{ command: string[], env?: Record<string, string> }>>} */
const BROWSERS = {
  // In their own namespace the tests run as root, for whom Chromium has no sandbox.
  chromium: async (home) => ({
    command: [chromiumPath(), '--headless', '--no-sandbox', '--disable-gpu', '--no-first-run', '--remote-debugging-port=0', `--user-data-dir=${home}`],
  }),
  firefox: async (home) => ({ command: ['firefox-esr', '--headless', '--no-remote', '--profile', home] }),
  async webkit() {
    const screen = spawn('Xvfb', ['-displayfd', '1', '-nolisten', 'tcp', '-nolisten', 'unix'], { stdio: ['ignore', 'pipe', 'inherit'] });
    const [display] = await once(screen.stdout, 'data');
    const [program] = execFileSync('sh', ['-c', 'ls -r /usr/lib/*/webkit2gtk-4.*/MiniBrowser']).toString().split('\n');
    return { command: [program], env: { DISPLAY: `:${parseInt(display)}`, GDK_BACKEND: 'x11', WEBKIT_DISABLE_COMPOSITING_MODE: '1' } };
  },
};

/**
 * The browser ends with the test's namespace.
 * @param {string} name
 */
export async function startBrowser(name) {
  assertOnlyLoopback();
  /** @type {object[]} */
  const jobs = [];
  /** @type {((seen: Report) => void)[]} */
  const listeners = [];
  let [isRunning, printed] = [false, ''];
  const origin = await site(async (request, response) => {
    if (request.url === '/exchange') {
      isRunning = true;
      for (const [id, seen] of /** @type {[number, Report][]} */ (await json(request))) listeners[id](seen);
      await sleep(EXCHANGE_INTERVAL);
      return response.end(JSON.stringify(jobs.splice(0)));
    }
    // One library's modules import each other without the extension.
    const script = `.${new URL(String(request.url), origin).pathname.replace(/\.js$/, '')}.js`;
    if (existsSync(script)) return response.setHeader('Content-Type', 'text/javascript').end(readFileSync(script));
    return response.setHeader('Content-Type', 'text/html').end(PAGE);
  });
  const home = scratchFolder();
  const { command: [program, ...flags], env } = await BROWSERS[name](home);
  const child = spawn(program, [...flags, origin], { env: { PATH: process.env.PATH, HOME: home, TMPDIR: process.env.TMPDIR, ...env }, stdio: ['ignore', 'ignore', 'pipe'] });
  child.stderr.on('data', (text) => (printed += text));
  await eventually(`${name} runs the page`, () => isRunning || (child.exitCode !== null && assert.fail(printed)));
  return {
    origin,
    /** @param {string} client @returns {import('./trial.js').Follow} */
    follower: (client) => (url, channels, report) => jobs.push({ id: listeners.push(report) - 1, client, url, channels }),
  };
}
