// The console. Whatever comes from the server goes into the page as text nodes, never as markup.

import { Client } from './tmq.js';

/**
 * @typedef {object} Stats
 * @property {string} version
 * @property {Record<string, number>} figures
 * @property {{ name: string, subscribers: number, published: number, bytes: number }[]} channels
 * @property {{ address: string, name: string, command: string, lag: number }[]} slowest
 */

const POINTS = 60;
const SHOWN_MESSAGES = 300;
const SHOWN_CHARACTERS = 2000;

/** @param {string} selector */
const find = (selector) => /** @type {HTMLInputElement} */ (document.querySelector(selector));

/** @param {string} tag @param {(string | Node)[]} children */
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/** @param {(string | Node)[]} cells */
const row = (...cells) => element('tr', ...cells.map((cell) => element('td', cell)));

const count = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 }).format;

/** @param {number} bytes */
function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
}

/** @param {number} seconds */
function span(seconds) {
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86_400)} days`;
}

/** @type {Record<string, number[]>} */
const series = {};

/** @param {string} id @param {number} value @param {string} label @param {string} detail */
function plot(id, value, label, detail) {
  const values = (series[id] = [...(series[id] ?? []), value].slice(-POINTS));
  const top = Math.max(...values, 1) * 1.15;
  const first = POINTS - values.length;
  const line = values.map((each, index) => `${first + index},${98 - (98 * each) / top}`).join(' ');
  const svg = find(`#${id} svg`);
  svg.setAttribute('viewBox', `0 0 ${POINTS - 1} 100`);
  svg.setAttribute('preserveAspectRatio', 'none');
  svg.replaceChildren();
  for (const [tag, points] of [['polygon', `${first},100 ${line} ${POINTS - 1},100`], ['polyline', line]]) {
    svg.appendChild(document.createElementNS('http://www.w3.org/2000/svg', tag)).setAttribute('points', points);
  }
  find(`#${id} output`).textContent = label;
  find(`#${id} small`).textContent = detail;
}

/** @param {Stats} now @param {Stats} before @param {number} seconds */
function show(now, before, seconds) {
  const { figures } = now;
  /** @param {number} later @param {number} earlier */
  const rate = (later, earlier) => Math.round(Math.max(0, later - earlier) / seconds);
  for (const [id, name] of [['in', 'messages_published_total'], ['out', 'messages_delivered_total']]) {
    const value = rate(figures[name], before.figures[name]);
    plot(id, value, `${count(value)}/s`, `${count(figures[name])} in all`);
  }
  const history = `history ${size(figures.history_bytes)} of ${size(figures.history_limit_bytes)}`;
  plot('memory', figures.resident_bytes, size(figures.resident_bytes), history);
  plot('connections', figures.connections, count(figures.connections), `${count(figures.subscribers)} subscribed`);
  find('#about').textContent = `${now.version} · up ${span(figures.uptime_seconds)} · ${count(figures.channels)} channels`;
  find('#closed').textContent = `${count(figures.slow_subscribers_total)} closed for falling behind`;
  // A row that is replaced would take the keyboard's focus with it.
  if (!find('#channels').querySelector(':focus-visible')) {
    find('#channels').replaceChildren(...now.channels.map(({ name, subscribers, published, bytes }) => {
      const earlier = before.channels.find((channel) => channel.name === name);
      const button = Object.assign(element('button', name), { onclick: () => watch(name) });
      return row(button, earlier ? count(rate(published, earlier.published)) : '–', count(subscribers), size(bytes));
    }));
  }
  find('#slowest').replaceChildren(...now.slowest.map(({ address, name, command, lag }) => row(name || address, command, size(lag))));
}

let token = '';
/** @returns {HeadersInit} */
const credentials = () => (token ? { Authorization: `Bearer ${token}` } : {});

/** @param {string} text */
function setStatus(text) {
  find('#status').textContent = text;
  find('#status').classList.toggle('live', text === 'Live');
}

async function followStats() {
  /** @type {{ stats: Stats, time: number } | undefined} */
  let last;
  for (;;) {
    try {
      const response = await fetch('stats', { headers: credentials() });
      const stats = await response.json();
      const time = performance.now();
      find('#sign-in').hidden = response.ok;
      setStatus(response.ok ? 'Live' : stats.error);
      if (response.ok) show(stats, last?.stats ?? stats, last ? (time - last.time) / 1000 : 1);
      last = response.ok ? { stats, time } : undefined;
    } catch {
      setStatus('The server is not answering');
    }
    await new Promise((resume) => setTimeout(resume, 1000));
  }
}

/** @type {(() => HTMLElement)[]} Made only if they are still among the latest when the page is next drawn. */
let unseen = [];

/** @param {() => HTMLElement} make */
function append(make) {
  if (unseen.push(make) > 2 * SHOWN_MESSAGES) unseen = unseen.slice(-SHOWN_MESSAGES);
  if (unseen.length > 1) return;
  requestAnimationFrame(() => {
    const list = find('#messages');
    const wasAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 24;
    list.append(...unseen.splice(0).map((each) => each()));
    while (list.children.length > SHOWN_MESSAGES) list.firstChild?.remove();
    if (wasAtEnd) list.scrollTop = list.scrollHeight;
  });
}

/** @param {string} text */
const notice = (text) => append(() => Object.assign(element('li', text), { className: 'notice' }));

/** @param {import('./tmq.js').Message} message */
function appendMessage({ cursor, data }) {
  const time = new Date(Number(cursor) / 1e6);
  const start = data.slice(0, SHOWN_CHARACTERS);
  const more = data.length > SHOWN_CHARACTERS ? '…' : '';
  append(() => {
    const text = typeof start === 'string' ? start : Array.from(start, (byte) => byte.toString(16).padStart(2, '0')).join(' ');
    const clock = time.toLocaleTimeString('en-GB', { hour: '2-digit', minute: '2-digit', second: '2-digit', fractionalSecondDigits: 3 });
    return element('li', element('time', clock), element('span', text + more));
  });
}

/** @type {Client | undefined} */
let client;

/** @param {string} channel */
function watch(channel) {
  find('#watch-channel').value = find('#publish-channel').value = channel;
  find('#example').textContent = `curl -d hello ${new URL(`channels/${encodeURIComponent(channel)}`, location.href)}`;
  unseen = [];
  find('#messages').replaceChildren();
  client?.close();
  client = new Client({ token });
  client.subscribe(channel, {
    since: '0',
    onMessage: appendMessage,
    onGap: ({ missed }) => notice(missed ? `${missed} messages were missed here` : 'Messages may have been missed here'),
    onError: ({ message }) => notice(message),
  });
}

async function publish() {
  const path = `channels/${encodeURIComponent(find('#publish-channel').value)}`;
  try {
    const response = await fetch(path, { method: 'POST', headers: credentials(), body: find('#payload').value });
    const { receivers, error } = await response.json();
    find('#receipt').textContent = error ?? `Sent to ${receivers} ${receivers === 1 ? 'subscriber' : 'subscribers'}`;
    if (response.ok) find('#payload').value = '';
  } catch {
    find('#receipt').textContent = 'The server is not answering';
  }
}

/** @param {string} selector @param {() => unknown} action */
function onSubmit(selector, action) {
  find(selector).addEventListener('submit', (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit('#watch', () => watch(find('#watch-channel').value));
onSubmit('#publish', publish);
onSubmit('#sign-in', () => {
  token = find('#token').value.trim();
  watch(find('#watch-channel').value);
});
watch(find('#watch-channel').value);
void followStats();
