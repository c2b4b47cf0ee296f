// The page that runs clients in a browser. It asks its site for jobs, and posts back what each client sees.

import { eventsUrl, followWith, watch } from './event_source.js';

/** @type {Record<string, import('./trial.js').Follow>} */
const CLIENTS = {
  EventSource: followWith(EventSource),

  async 'tmq.js'(url, channels, report) {
    const client = new (await import(`${url}/tmq.js`)).Client();
    for (const channel of channels) {
      client.subscribe(channel, { onMessage: (/** @type {{ data: string }} */ { data }) => report({ data }), onGap: () => report({ gap: channel }) });
    }
    // Requests are answered in order.
    await client.publish('other', '');
    report({ ready: true });
  },

  'event-source-polyfill': followWith(Reflect.get(window, 'EventSourcePolyfill')),

  async 'fetch-event-source'(url, channels, report) {
    const path = '/node_modules/@microsoft/fetch-event-source/lib/esm/index.js';
    await (await import(path)).fetchEventSource(eventsUrl(url, channels), {
      onmessage(/** @type {{ event: string, data: string }} */ { event, data }) {
        if (event === 'heartbeat') report({ ready: true });
        else report(event === 'gap' ? { gap: JSON.parse(data).channel } : { data });
      },
      onclose() {
        throw new Error('this makes it reconnect');
      },
    });
  },

  htmx(url, channels, report) {
    const outer = document.body.appendChild(document.createElement('div'));
    outer.innerHTML = `<div hx-ext="sse" sse-connect="${eventsUrl(url, channels)}"><p sse-swap="message"></p></div>`;
    outer.addEventListener('htmx:sseOpen', (event) => watch(/** @type {CustomEvent} */ (event).detail.source, report), { once: true });
    outer.addEventListener('htmx:sseMessage', () => report({ data: String(outer.textContent) }));
    Reflect.get(window, 'htmx').process(outer);
  },
};

/** @type {[number, import('./trial.js').Report][]} */
const reports = [];
for (;;) {
  const response = await fetch('/exchange', { method: 'POST', body: JSON.stringify(reports.splice(0)) });
  for (const { id, client, url, channels } of await response.json()) {
    Promise.try(CLIENTS[client], url, channels, (seen) => reports.push([id, seen])).catch((error) => reports.push([id, { error: `${error}` }]));
  }
}
