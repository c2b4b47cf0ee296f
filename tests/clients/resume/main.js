// Puts the clients of one platform through the resume test, all at once: `chromium`, `firefox`, `webkit`, `node` or `python`.

import { spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import { startBrowser } from './browsers.js';
import { eventsUrl, followWith } from './event_source.js';
import { trial } from './trial.js';

/** @typedef {import('./trial.js').Follow} Follow */

/** @param {string} library @returns {Follow} */
const inPython = (library) => (url, channels, report) => {
  const flags = ['tests/clients/resume/follow.py', library, eventsUrl(url, channels)];
  // Without the environment, which may name a proxy.
  const child = spawn('target/tools/python/bin/python', flags, { env: {}, stdio: ['ignore', 'pipe', 'inherit'] });
  createInterface(child.stdout).on('line', (line) => report(JSON.parse(line)));
  child.on('exit', () => report({ error: 'it has ended' }));
};

/** @type {Promise<boolean>[]} */
const outcomes = [];

/**
 * @param {string} client
 * @param {Follow} follow
 * @param {Parameters<typeof trial>[1]} options
 */
function run(client, follow, options) {
  const name = `${client}, on ${options.channels ?? 'a'}, behind ${options.behind ?? 'no proxy'}`;
  const say = (/** @type {string} */ verdict) => console.log(`${name}: ${verdict.replaceAll(/x{20,}/g, '…')}`);
  outcomes.push(trial(follow, options).then(() => (say('ok'), true), ({ message }) => (say(`FAILED at ${message}`), false)));
}

const [platform, channels] = [process.argv[2], ['a', 'b']];
if (platform === 'node') {
  for (const name of [2, 3, 4, 5].map((major) => `eventsource-${major}`)) {
    const module = await import(name);
    const follow = followWith(module.EventSource ?? module.default);
    run(name, follow, {});
    run(name, follow, { channels, behind: 'nginx' });
  }
} else if (platform === 'python') {
  for (const name of ['requests', 'httpx', 'sseclient-py']) {
    run(name, inPython(name), {});
    run(name, inPython(name), { channels, behind: 'nginx' });
  }
} else {
  const { origin, follower } = await startBrowser(platform);
  const [flags, givesUp] = [['--allow-origin', origin], platform === 'firefox'];
  for (const behind of [undefined, 'nginx', 'haproxy']) {
    run('EventSource', follower('EventSource'), { flags, behind, givesUp });
    run('EventSource', follower('EventSource'), { flags, behind, givesUp, channels });
    run('tmq.js', follower('tmq.js'), { flags, behind, channels });
  }
  run('htmx', follower('htmx'), { flags, givesUp });
  for (const name of ['event-source-polyfill', 'fetch-event-source', 'EventSource with openWithLastId', 'htmx with openWithLastId']) {
    run(name, follower(name), { flags });
  }
}
process.exit((await Promise.all(outcomes)).every(Boolean) ? 0 : 1);
