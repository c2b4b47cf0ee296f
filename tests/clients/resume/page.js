// The page that runs clients in a browser. It asks its site for jobs, and posts back what each client sees.

import { eventsUrl, followWith, watch } from './event_source.js';

/** From docs/http.md. @type {(url: string) => EventSource} */
const openWithLastId = Reflect.get(window, 'openWithLastId');

/** @type {Record<string, import('./trial.js').Follow>} */
const CLIENTS = {
  EventSource: followWith(EventSource),

  'EventSource with openWithLastId': function follow(url, channels, report) {
    const source = openWithLastId(eventsUrl(url, channels));
    source.onmessage = ({ data }) => report({ data });
    source.onerror = () => source.readyState === source.CLOSED && setTimeout(follow, 1000, url, channels, report);
    watch(source, report);
  },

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

  htmx: (url, channels, report) => followWithHtmx(url, channels, report),

  'htmx with openWithLastId': (url, channels, report) => followWithHtmx(url, channels, report, openWithLastId),
};

/**
 * @param {string} url
 * @param {string[]} channels
 * @param {(seen: import('./trial.js').Report) => void} report
 * @param {(url: string) => EventSource} [open] In place of the extension's own.
 */
function followWithHtmx(url, channels, report, open) {
  const [htmx, target] = [Reflect.get(window, 'htmx'), eventsUrl(url, channels)];
  const others = htmx.createEventSource;
  htmx.createEventSource = (/** @type {string} */ asked) => {
    if (asked !== target) return others(asked);
    const source = (open ?? others)(target);
    watch(source, report);
    return source;
  };
  const outer = document.body.appendChild(document.createElement('div'));
  outer.innerHTML = `<div hx-ext="sse" sse-connect="${target}"><p sse-swap="message"></p></div>`;
  outer.addEventListener('htmx:sseMessage', () => report({ data: String(outer.textContent) }));
  htmx.process(outer);
}

/** @type {[number, import('./trial.js').Report][]} */
const reports = [];
for (;;) {
  const response = await fetch('/exchange', { method: 'POST', body: JSON.stringify(reports.splice(0)) });
  for (const { id, client, url, channels } of await response.json()) {
    Promise.try(CLIENTS[client], url, channels, (seen) => reports.push([id, seen])).catch((error) => reports.push([id, { error: `${error}` }]));
  }
}
