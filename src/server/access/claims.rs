//! What a token says, once its signature is known to be good.

use super::Grant;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::time::Duration;

/// Seconds by which the issuer's clock may be ahead.
const NOT_BEFORE_LEEWAY: f64 = 60.0;
const TIME: &str = "a number of seconds since 1970";

#[derive(serde::Deserialize)]
pub(super) struct Claims(Map<String, Value>);

#[derive(serde::Deserialize)]
#[serde(untagged)]
enum Audience {
    One(String),
    Many(Vec<String>),
}

impl Claims {
    /// Null is absent, because that is how Go and others write an empty list or an unset field.
    fn take<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<Option<T>, String> {
        serde_json::from_value(self.0.remove(name).unwrap_or_default())
            .map_err(|_| format!("the token's claim {name} must be {expected}"))
    }

    /// What the token allows, and for how long after `now`; or why it is refused.
    pub(super) fn check(mut self, audience: Option<&str>, now: Duration) -> Result<(Grant, Duration), String> {
        let expires: f64 = self.take("exp", TIME)?.ok_or("the token has no claim exp, which says when it expires")?;
        let left = expires - now.as_secs_f64();
        if left <= 0.0 {
            return Err("the token has expired".into());
        }
        if self.take("nbf", TIME)?.is_some_and(|start: f64| start > now.as_secs_f64() + NOT_BEFORE_LEEWAY) {
            return Err("the token is not valid yet".into());
        }
        self.check_audience(audience)?;
        let grant = Grant {
            publish: self.take("publish", "a list of globs")?.unwrap_or_default(),
            subscribe: self.take("subscribe", "a list of globs")?.unwrap_or_default(),
            admin: self.take("admin", "true or false")?.unwrap_or_default(),
            aud: None,
        };
        Ok((grant, Duration::try_from_secs_f64(left).unwrap_or(Duration::MAX)))
    }

    fn check_audience(&mut self, expected: Option<&str>) -> Result<(), String> {
        let mut named = match self.take("aud", "a string or a list of strings")? {
            Some(Audience::One(name)) => vec![name],
            Some(Audience::Many(names)) => names,
            None => Vec::new(),
        };
        named.retain(|name| !name.is_empty());
        let cause = match expected {
            None if named.is_empty() => return Ok(()),
            Some(expected) if named.iter().any(|name| name == expected) => return Ok(()),
            None => "the token names an audience, and the server has no --jwt-audience",
            Some(_) if named.is_empty() => "the token has no claim aud, and the server has --jwt-audience",
            Some(_) => "the token is for another audience than --jwt-audience",
        };
        Err(cause.into())
    }
}
