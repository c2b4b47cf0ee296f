//! Finds settings of the backplane under which a node would start, and then give only gaps or refusals.

use super::link::Link;
use super::trouble::Trouble;
use redis::{Connection, InfoDict};

/// Returns the backplane's `maxmemory`, if it has one.
pub(super) fn check(link: &Link, connection: &mut Connection) -> Result<Option<usize>, Trouble> {
    check_settings(&link.keys, connection).map_err(|trouble| trouble.at("--backplane", link))
}

fn check_settings(keys: &[String], connection: &mut Connection) -> Result<Option<usize>, Trouble> {
    let info: InfoDict = redis::cmd("INFO").query(connection)?;
    if ["redis_mode", "server_mode"].iter().any(|name| info.get::<String>(name).as_deref() == Some("sentinel")) {
        return Err(Trouble::lasting("is a Sentinel; give it as --backplane-sentinel, and the master's name here"));
    }
    let max_memory = info.get::<usize>("maxmemory").filter(|&bytes| bytes > 0);
    let policy = info.get::<String>("maxmemory_policy").unwrap_or_default();
    if max_memory.is_some() && policy.starts_with("allkeys") {
        return Err(Trouble::lasting(format!(
            "may evict the stream, because its maxmemory-policy is {policy}; set that to noeviction or a volatile one"
        )));
    }
    // Loaded even if the backplane has it already, because it will not have the writer's after a restart.
    let hash: String = redis::cmd("SCRIPT").arg("LOAD").arg(include_str!("check.lua")).query(connection)?;
    let fault: Option<String> = redis::cmd("EVALSHA").arg(hash).arg(keys.len()).arg(keys).query(connection)?;
    fault.map_or(Ok(max_memory), |fault| Err(Trouble::lasting(fault)))
}
