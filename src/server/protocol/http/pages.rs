//! What can be read and is not a channel: the console, the client module, and the server's state.

use super::response::{JSON, Responder};
use crate::Namespace;
use crate::server::session::{Description, Metric, Outcome, Purpose, Session, Status};
use serde_json::{Value, json};

/// Rows in each of the console's tables.
const ROWS: usize = 8;

const PAGE: &str = "Content-Type: text/html; charset=utf-8\r\nContent-Security-Policy: default-src 'self'; \
                    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'\r\n";
const METRICS: &str = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n";
const SCRIPT: &str = "Content-Type: text/javascript; charset=utf-8\r\n";

/// Its headers and its text. These are the same for everyone, so anyone may have them.
pub(super) fn asset(path: &str) -> Option<(&'static str, &'static str)> {
    Some(match path {
        "/" => (PAGE, include_str!("assets/console.html")),
        "/console.css" => ("Content-Type: text/css; charset=utf-8\r\n", include_str!("assets/console.css")),
        "/console.js" => (SCRIPT, include_str!("assets/console.js")),
        "/tmq.js" => (SCRIPT, include_str!("assets/tmq.js")),
        _ => return None,
    })
}

pub(super) fn exists(path: &str) -> bool {
    asset(path).is_some() || matches!(path, "/healthz" | "/metrics" | "/stats")
}

pub(super) fn serve(session: &mut Session<'_>, responder: &Responder, path: &str) -> Outcome {
    let (headers, body) = match asset(path) {
        Some((headers, text)) => (headers, text.into()),
        None if path == "/healthz" => {
            session.services().sequencer.check_health().map(|()| (JSON, r#"{"status":"ok"}"#.into()))?
        }
        None => {
            session.check_admin(path)?;
            if path == "/stats" {
                send_stats(session, responder.clone());
                return Ok(());
            }
            (METRICS, metrics(session))
        }
    };
    responder.send(session.out, Status::Ok, headers, |to| to.extend_from_slice(body.as_bytes()));
    Ok(())
}

/// In Prometheus's text format. No client's text is in it.
fn metrics(session: &Session<'_>) -> String {
    let lines = |(name, help, value): Metric| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP tmq_{name} {help}\n# TYPE tmq_{name} {kind}\ntmq_{name} {value}\n")
    };
    session.services().list_metrics().into_iter().map(lines).collect()
}

fn send_stats(session: &mut Session<'_>, responder: Responder) {
    let channels = session.engine().heaviest().take(64 * ROWS).filter(|channel| {
        channel.namespace == Namespace::Plain && session.rights().may_subscribe((&channel.name).into())
    });
    let channels = channels.take(ROWS).map(|channel| {
        json!({
            "name": String::from_utf8_lossy(&channel.name),
            "subscribers": channel.subscribers,
            "published": channel.pushed,
            "messages": channel.messages,
            "bytes": channel.bytes,
        })
    });
    let mut stats = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "figures": session.services().list_metrics().into_iter().map(|(name, _, value)| (name, value)).collect::<Value>(),
        "channels": channels.collect::<Value>(),
    });
    let row = |Description { peer, identity, lag, .. }| json!({ "address": peer, "name": identity.name, "command": identity.last_command, "lag": lag });
    session.find(
        Purpose::Slowest(ROWS),
        |connection| connection.lag > 0,
        move |slowest, to| {
            let mut slowest = slowest.unwrap_or_default();
            slowest.sort_by_key(|connection| std::cmp::Reverse(connection.lag));
            stats["slowest"] = slowest.into_iter().take(ROWS).map(row).collect();
            responder.send(to, Status::Ok, JSON, |to| to.extend_from_slice(stats.to_string().as_bytes()));
        },
    );
}
