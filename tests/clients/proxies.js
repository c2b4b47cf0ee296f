// nginx and HAProxy, with the settings that docs/http.md gives.

import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { eventually, scratchFolder } from './stage.js';

/** The tests have a network to themselves, and the kernel gives out no port this low. */
let nextPort = 20_000;

/**
 * The settings in the docs, with these changes.
 * @param {string} language
 * @param {Record<string, string>} changes
 */
function documented(language, changes) {
  let settings = readFileSync('docs/http.md', 'utf8').split(`\`\`\`${language}\n`)[1].split('```')[0];
  for (const [from, to] of Object.entries(changes)) {
    assert(settings.includes(from), `the ${language} settings lack ${from}`);
    settings = settings.replace(from, () => to);
  }
  return settings;
}

/** @type {Record<string, (from: string, to: string, folder: string) => { settings: string, flags: string[] }>} */
const PROXIES = {
  nginx(from, to, folder) {
    const paths = ['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'].map((kind) => `${kind}_temp_path ${kind};`).join('');
    const http = documented('nginx', { 'listen 80;': `listen ${from};`, '127.0.0.1:8080': to });
    return {
      settings: `daemon off; master_process off; user root root; pid pid; events {} http { access_log off; ${paths} ${http} }`,
      flags: ['-e', 'stderr', '-p', folder, '-c'],
    };
  },
  haproxy: (from, to) => ({
    settings: `global\n  maxconn 100\n${documented('haproxy', { 'bind :80': `bind ${from}`, '127.0.0.1:8080': to })}`,
    flags: ['-q', '-f'],
  }),
};

/**
 * Starts a proxy in front of the server on `port`.
 * @param {string} name
 * @param {number} port
 */
export async function proxy(name, port) {
  const [own, folder, unpacked] = [nextPort++, scratchFolder(), `target/tools/debian/usr/sbin/${name}`];
  const { settings, flags } = PROXIES[name](`127.0.0.1:${own}`, `127.0.0.1:${port}`, folder);
  writeFileSync(`${folder}/settings`, settings);
  const child = spawn(existsSync(unpacked) ? unpacked : name, [...flags, `${folder}/settings`], { stdio: 'inherit' });
  const url = `http://127.0.0.1:${own}`;
  await eventually(`${name} answers`, () => fetch(`${url}/healthz`).then(({ ok }) => ok, () => false));
  return { url, port: own, stop: () => child.kill('SIGKILL') };
}
