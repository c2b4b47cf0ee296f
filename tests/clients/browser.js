import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { createHash, X509Certificate } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { after, test } from 'node:test';
import { proxy } from './proxies.js';
import { Relay } from './relay.js';
import { assertOnlyLoopback, eventually, launch, scratchFolder, serve, site } from './stage.js';

assertOnlyLoopback();
const folder = scratchFolder();
const [cert, key] = [`${folder}/cert.pem`, `${folder}/key.pem`];
execFileSync('openssl', ['req', '-x509', '-newkey', 'rsa:2048', '-nodes', '-subj', '/CN=localhost', '-out', cert, '-keyout', key], { stdio: 'ignore' });
const publicKey = new X509Certificate(readFileSync(cert)).publicKey.export({ type: 'spki', format: 'der' });
// It trusts this one key, and no other.
const browser = await launch(`--ignore-certificate-errors-spki-list=${createHash('sha256').update(publicKey).digest('base64')}`);
after(() => browser.close());

async function start(context, ...flags) {
  const server = await serve(...flags);
  context.after(server.stop);
  return server;
}

async function open(context, url) {
  const page = await browser.newPage();
  context.after(() => page.close());
  await page.goto(url);
  await page.evaluate(() => (window.seen = []));
  return page;
}

async function sees(page, expected) {
  await page.waitForFunction((count) => window.seen.length >= count, expected.length);
  assert.deepEqual(await page.evaluate(() => window.seen.splice(0)), expected);
}

test('the module has bytes, patterns, errors and an end', async (context) => {
  const server = await start(context, '--max-name', '8');
  const link = await Relay.to(server.port);
  const page = await open(context, link.url);
  await page.evaluate(async () => {
    const client = new (await import('./tmq.js')).Client();
    const note = (...what) => window.seen.push(what.join());
    client.subscribe('a name that is too long', { onError: ({ status }) => note(status) });
    client.subscribe('gone', { onMessage: () => note('too late') })();
    client.psubscribe('*', { onMessage: ({ channel, data }) => note(channel, data), onGap: ({ pattern }) => note('gap', pattern) });
    window.receipt = await client.publish('gone', new Uint8Array([255, 10, 0]));
  });
  await sees(page, ['414', 'gone,255,10,0']);
  assert.equal(await page.evaluate(() => window.receipt.receivers), 1);
  link.cut('close');
  await server.post('away', 'meanwhile');
  link.restore(server.port);
  await sees(page, ['away,meanwhile']);
});

test('the module starts a pattern from a cursor, and heartbeats keep that cursor from expiring', async (context) => {
  const server = await start(context, '--heartbeat', '100ms', '--max-age', '3s');
  const link = await Relay.to(server.port);
  const page = await open(context, `${link.url}/healthz`);
  await server.post('room.1', 'kept');
  await page.evaluate(async () => {
    const client = new (await import('./tmq.js')).Client();
    client.psubscribe('room.*', { since: '0', onMessage: ({ data }) => window.seen.push(data), onGap: () => window.seen.push('gap') });
  });
  await sees(page, ['kept']);
  const heartbeats = link.heartbeats + 40;
  await eventually('the cursor of the message is older than max-age', () => link.heartbeats >= heartbeats);
  link.cut('close');
  await server.post('room.2', 'meanwhile');
  link.restore(server.port);
  await sees(page, ['meanwhile']);
});

test('the module loses only the subscription that is over a limit, even when it has more than fit one message', async (context) => {
  const server = await start(context, '--public', '*', '--password', 'sesame');
  const page = await open(context, `${server.url}/healthz`);
  const name = (number) => `${number}`.padEnd(500, '.');
  await fetch(`${server.url}/channels/${name(127)}?token=sesame`, { method: 'POST', body: 'kept' });
  await page.evaluate(async (names) => {
    const client = new (await import('./tmq.js')).Client();
    const onMessage = ({ data }) => window.seen.push(data);
    names.forEach((name, at) => client.subscribe(name, { since: '0', onMessage, onError: ({ status }) => window.seen.push(`${at}: ${status}`) }));
  }, Array.from({ length: 129 }, (_, number) => name(number)));
  await page.waitForFunction(() => window.seen.length >= 2);
  assert.deepEqual(await page.evaluate(() => window.seen.sort()), ['128: 429', 'kept']);
});

test('the module stays while it is idle, and is closed when it vanishes behind a proxy', async (context) => {
  const server = await start(context, '--heartbeat', '1s');
  const link = await Relay.to(server.port);
  const page = await open(context, `${link.url}/healthz`);
  await page.evaluate(async () => new (await import('./tmq.js')).Client({ onStatus: (is) => window.seen.push(is) }).subscribe('a', {}));
  await sees(page, [true]);
  const heartbeats = link.heartbeats + 4;
  await eventually('heartbeats come', () => link.heartbeats >= heartbeats);
  await sees(page, []);
  link.silence();
  await eventually('it is not counted', async () => (await (await server.post('a', '')).json()).receivers === 0);
});

test('a page of a named origin may send credentials and headers of its own', async (context) => {
  const origin = await site();
  const [server, page] = [await start(context, '--allow-origin', origin), await open(context, origin)];
  const status = await page.evaluate(async (url) => {
    new EventSource(`${url}/events?channel=a&since=0`, { withCredentials: true }).onmessage = ({ data }) => window.seen.push(data);
    const headers = { traceparent: `00-${'1'.repeat(32)}-${'2'.repeat(16)}-01` };
    return (await fetch(`${url}/channels/a`, { method: 'POST', credentials: 'include', headers, body: 'traced' })).status;
  }, server.url);
  assert.equal(status, 200);
  await sees(page, ['traced']);
});

for (const name of ['nginx', 'haproxy']) {
  test(`behind ${name} the console is live, and a large message passes`, async (context) => {
    const front = await proxy(name, (await start(context)).port);
    context.after(front.stop);
    const page = await open(context, front.url);
    await page.getByText('Live', { exact: true }).waitFor();
    assert.equal((await fetch(`${front.url}/channels/large`, { method: 'POST', body: new Uint8Array(5 << 20) })).status, 200);
  });
}

test('a page of another origin can neither publish nor subscribe', async (context) => {
  const server = await start(context);
  const page = await open(context, await site());
  const outcomes = await page.evaluate(async (url) => {
    const attempt = (target) => new Promise((resolve) => {
      target.onopen = () => resolve('open');
      target.onerror = () => resolve('refused');
    });
    await fetch(`${url}/channels/a`, { method: 'POST', mode: 'no-cors', body: 'by fetch' });
    return Promise.all([
      fetch(`${url}/channels/a`).then(() => 'read', () => 'refused'),
      attempt(new EventSource(`${url}/events?channel=a`)),
      attempt(new WebSocket(`${url.replace('http', 'ws')}/ws`)),
    ]);
  }, server.url);
  assert.deepEqual(outcomes, ['refused', 'refused', 'refused']);
  await page.setContent(`<form method="post" action="${server.url}/channels/a"><button name="by" value="form"></button></form>`);
  const [response] = await Promise.all([page.waitForResponse(/channels/), page.click('button')]);
  assert.equal(response.status(), 403);
  assert.deepEqual((await (await fetch(`${server.url}/channels/a`)).json()).messages, []);
});

test('the console shows history, publishes, and keeps names and payloads text', async (context) => {
  const server = await start(context);
  const markup = '<img src=x onerror="seen.push(1)">';
  await server.post(markup, markup);
  const page = await open(context, 'about:blank');
  const trouble = [];
  page.on('pageerror', (error) => trouble.push(error)).on('console', (line) => trouble.push(line.text()));
  page.on('request', (request) => request.url().startsWith(server.url) || trouble.push(request.url()));
  await page.goto(server.url);
  await page.locator('#channels').getByRole('button', { name: markup }).click();
  await page.getByLabel('Message', { exact: true }).fill('<b>live</b>');
  await page.locator('#messages li').waitFor();
  await page.getByRole('button', { name: 'Publish' }).click();
  await page.getByText('Sent to 1 subscriber').waitFor();
  await page.locator('#in').getByText('2 in all').waitFor();
  assert.deepEqual(await page.locator('#messages span').allTextContents(), [markup, '<b>live</b>']);
  assert.equal(await page.locator('img, b').count(), 0);
  assert.deepEqual(trouble, []);
});

test('over TLS, the console asks for the password, and EventSource takes it too', async (context) => {
  const server = await start(context, '--tls-cert', cert, '--tls-key', key, '--password', 'open sesame');
  const page = await open(context, server.url);
  await page.evaluate(() => (new EventSource('events?channel=news&since=0&token=open+sesame').onmessage = ({ data }) => window.seen.push(data)));
  await page.getByLabel('Password or token').fill('open sesame');
  await page.getByRole('button', { name: 'Sign in' }).click();
  await page.getByText('Live', { exact: true }).waitFor();
  await page.getByLabel('Message', { exact: true }).fill('in private');
  await page.getByRole('button', { name: 'Publish' }).click();
  await page.locator('#messages').getByText('in private').waitFor();
  await sees(page, ['in private']);
});
