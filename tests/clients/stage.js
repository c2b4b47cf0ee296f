// Chromium, and servers for it to talk to.

import assert from 'node:assert/strict';
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { networkInterfaces, tmpdir } from 'node:os';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { chromium } from 'playwright-core';

/** How long a test waits for what must happen. Only a failing test waits this long. */
const PATIENCE = 60_000;

/** The test that starts a script removes its `TMPDIR`. */
export const scratchFolder = () => mkdtempSync(`${tmpdir()}/tmq-`);

/**
 * The block of code in docs/http.md that has `words`.
 * @param {string} language
 * @param {string} words
 */
export function documented(language, words) {
  const blocks = readFileSync('docs/http.md', 'utf8').split(`\`\`\`${language}\n`).slice(1).map((rest) => rest.split('```')[0]);
  return blocks.find((block) => block.includes(words)) ?? assert.fail(`no ${language} in the docs has ${words}`);
}

/** Browsers call their makers, whatever their settings say. */
export function assertOnlyLoopback() {
  assert.deepEqual(Object.keys(networkInterfaces()), ['lo'], 'run this with `cargo test`, which gives it a network of its own');
}

/**
 * @param {string} what
 * @param {() => boolean | Promise<boolean>} holds
 */
export async function eventually(what, holds) {
  const started = performance.now();
  while (!(await holds())) {
    assert(performance.now() - started < PATIENCE, `never happened: ${what}`);
    await sleep(20);
  }
}

export const chromiumPath = () => process.env.CHROMIUM ?? execFileSync('sh', ['-c', 'command -v chromium']).toString().trim();

/** @param {string[]} args */
export const launch = (...args) => chromium.launch({ executablePath: chromiumPath(), args });

/** @param {string[]} flags */
export async function serve(...flags) {
  const child = spawn(String(process.env.TMQ), ['serve', '--http', '0', ...flags], { stdio: ['ignore', 'ignore', 'pipe'] });
  /** @type {string[]} */
  const [line] = await once(createInterface(child.stderr), 'line');
  const [url, port] = line.match(/https?:\/\/127.0.0.1:(\d+)/) ?? assert.fail(line);
  return {
    url,
    port: Number(port),
    line,
    /** @param {string} channel @param {string} body */
    post: (channel, body) => fetch(`${url}/channels/${encodeURIComponent(channel)}`, { method: 'POST', body }),
    stop: () => child.kill('SIGKILL') && once(child, 'exit'),
  };
}

/**
 * Another origin, by default with an empty page.
 * @param {import('node:http').RequestListener} answer
 */
export async function site(answer = (_, response) => response.setHeader('Content-Type', 'text/html').end()) {
  const server = createServer({ keepAliveTimeout: 0 }, answer);
  await once(server.listen(0, '127.0.0.1').unref(), 'listening');
  return `http://127.0.0.1:${/** @type {import('node:net').AddressInfo} */ (server.address()).port}`;
}
