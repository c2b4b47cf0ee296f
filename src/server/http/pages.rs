//! What can be read and is not a channel: the console, the client module, and the server's state.

use super::response::{JSON, Responder};
use crate::Namespace;
use crate::server::census::Purpose;
use crate::server::client::Client;
use crate::server::failure::{Outcome, Status};
use crate::server::figures::{Figure, figures};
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

pub(super) fn serve(client: &mut Client<'_>, responder: &Responder, path: &str) -> Outcome {
    let (headers, body) = match asset(path) {
        Some((headers, text)) => (headers, text.into()),
        None if path == "/healthz" => client.server.check_health().map(|()| (JSON, r#"{"status":"ok"}"#.into()))?,
        None => {
            client.check_admin(path)?;
            if path == "/metrics" { (METRICS, metrics(client)) } else { (JSON, stats(client).to_string()) }
        }
    };
    responder.send(client.out, Status::Ok, headers, |to| to.extend_from_slice(body.as_bytes()));
    Ok(())
}

/// In Prometheus's text format. No client's text is in it.
fn metrics(client: &Client<'_>) -> String {
    let lines = |(name, help, value): Figure| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP tmq_{name} {help}\n# TYPE tmq_{name} {kind}\ntmq_{name} {value}\n")
    };
    figures(client.server).into_iter().map(lines).collect()
}

fn stats(client: &mut Client<'_>) -> Value {
    let mut slowest = client.find(Purpose::Slowest(ROWS), |_| true).unwrap_or_default();
    slowest.sort_by_key(|connection| std::cmp::Reverse(connection.lag));
    let slowest = slowest.iter().take(ROWS).map(|connection| {
        let identity = &connection.identity;
        json!({ "address": connection.peer, "name": identity.name, "command": identity.last_command, "lag": connection.lag })
    });
    let channels = client.engine().heaviest().take(64 * ROWS).filter(|channel| {
        channel.namespace == Namespace::Plain && client.rights().may_subscribe((&channel.name).into())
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
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "figures": figures(client.server).into_iter().map(|(name, _, value)| (name, value)).collect::<Value>(),
        "channels": channels.collect::<Value>(),
        "slowest": slowest.collect::<Value>(),
    })
}
