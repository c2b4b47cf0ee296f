// Makes docs/console.png: `TMQ=target/release/tmq node scripts/screenshot.js`. The left half is light, the right dark.

import { connect } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { launch, serve } from '../tests/clients/stage.js';

const server = await serve('--listen', '0');
const port = Number(/redis:\/\/[\d.]+:(\d+)/.exec(server.line)?.[1]);
/** @param {string} commands */
const client = (commands) => {
  const socket = connect(port, '127.0.0.1').on('error', () => {});
  socket.write(commands);
  return socket;
};
const channels = ['prices.gold', 'prices.oil', 'orders', 'sensors.hall-2', 'chat.lobby', 'builds'];
const publisher = client('').resume();
client('CLIENT SETNAME archiver\r\nSUBSCRIBE prices.gold\r\n');
const browser = await launch();
const page = await browser.newPage({ viewport: { width: 1240, height: 790 } });
await page.goto(server.url);
for (let tick = 0; tick < 620; tick++) {
  if (tick % 3 === 0) client(`SUBSCRIBE ${channels[tick % 5 + 1]}\r\n`).resume();
  const load = 120 + 50 * Math.sin(tick / 37) + 25 * Math.sin(tick / 11);
  channels.forEach((name, rank) => publisher.write(`PUBLISH ${name} ${'x'.repeat(80)}\r\n`.repeat(load / 2 ** rank)));
  if (tick % 9 === 0) await server.post('news', JSON.stringify({ item: tick / 9, gold: 2600 + Math.round(load / 3) }));
  await sleep(100);
}
const shots = [];
for (const colorScheme of /** @type {const} */ (['light', 'dark'])) {
  await page.emulateMedia({ colorScheme });
  shots.push(`data:image/png;base64,${(await page.screenshot()).toString('base64')}`);
}
await page.goto('about:blank');
await page.setContent(`<style>img { position: fixed; inset: 0 }</style>
  <img src="${shots[0]}"><img src="${shots[1]}" style="clip-path: inset(0 0 0 50%)">`);
await page.screenshot({ path: 'docs/console.png' });
await Promise.all([browser.close(), server.stop()]);
process.exit();
