//! Parses the values of flags. Each error says what was expected, and clap adds the flag's name.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::time::Duration;

/// As in Redis's configuration, `mb` is 1024 × 1024.
pub(super) fn parse_size(text: &str) -> Result<usize, String> {
    let size =
        parse_size::Config::new().with_binary().parse_size(text.trim()).ok().and_then(|size| size.try_into().ok());
    size.ok_or_else(|| "expected a size such as 4096, 512KiB or 64mb".into())
}

/// A size in the largest unit that divides it, as in `256MiB`.
pub(crate) fn format_size(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{}MiB", bytes >> 20),
        10.. => format!("{}KiB", bytes >> 10),
        _ => bytes.to_string(),
    }
}

pub(super) fn parse_lag(text: &str) -> Result<usize, String> {
    Some(parse_size(text)?).filter(|&size| size >= 64 << 10).ok_or_else(|| "it must be at least 64KiB".into())
}

pub(super) fn parse_count(text: &str) -> Result<usize, String> {
    text.trim()
        .replace('_', "")
        .parse()
        .ok()
        .filter(|&count| count > 0)
        .ok_or_else(|| "expected a number above 0".into())
}

pub(super) fn parse_mode(text: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(text.trim().trim_start_matches("0o"), 8).ok().filter(|&mode| mode <= 0o777);
    mode.ok_or_else(|| "expected permissions in octal, such as 660 or 0666".into())
}

pub(super) fn parse_threads(text: &str) -> Result<NonZeroUsize, String> {
    let threads = text.trim().parse().ok().filter(|threads: &NonZeroUsize| threads.get() <= 1024);
    threads.ok_or_else(|| "expected a number from 1 to 1024".into())
}

pub(super) fn parse_interval(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(10)..=Duration::from_secs(86_400);
    Some(parse_duration(text)?).filter(|time| range.contains(time)).ok_or_else(|| "it must be from 10ms to 24h".into())
}

/// A time such as `500ms`, `90s` or `1h 30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(&text).ok());
    duration.ok_or_else(|| "expected a time such as 500ms, 90s or 1h".into())
}

/// `HOST:PORT`, or a port alone, which means loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    if let Ok(port) = text.parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let expected =
        |cause: &dyn std::fmt::Display| format!("{cause}; expected an address such as 127.0.0.1:6379 or [::1]:6379");
    if text.starts_with(':') && !text.starts_with("::") {
        // To some programs this means every interface, and to others loopback.
        return Err(expected(&"the host is missing"));
    }
    let addresses = text.to_socket_addrs().map_err(|error| expected(&error))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| expected(&"the host has no address"))
}

/// The host of `HOST[:PORT]`.
pub(crate) fn without_port(authority: &str) -> &str {
    let split = authority.rsplit_once(':').filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()));
    split.map_or(authority, |(host, _)| host)
}

fn is_authority(text: &str) -> bool {
    !without_port(text).is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:[]".contains(&byte))
}

/// An origin, spelt as a browser would send it.
pub(crate) fn parse_origin(text: &str) -> Result<String, String> {
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    match text.split_once("://") {
        None if text == "*" => Ok(text),
        Some((scheme, authority)) if !scheme.is_empty() && is_authority(authority) => {
            let is_default =
                [("http", ":80"), ("https", ":443")].contains(&(scheme, &authority[without_port(authority).len()..]));
            Ok(if is_default { format!("{scheme}://{}", without_port(authority)) } else { text })
        }
        _ => {
            Err("expected a scheme and a host with no path, such as https://example.com or http://localhost:3000"
                .into())
        }
    }
}

pub(super) fn parse_host(text: &str) -> Result<String, String> {
    let text = text.trim().to_ascii_lowercase();
    is_authority(&text)
        .then(|| without_port(&text).trim_end_matches('.').into())
        .ok_or_else(|| "expected a name such as example.com".into())
}

pub(crate) fn parse_glob(text: &str) -> Result<String, &'static str> {
    Some(text.trim()).filter(|glob| !glob.is_empty()).map(String::from).ok_or("expected a glob such as 'news.*'")
}

pub(super) fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match &*text.trim().to_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" | "" => Ok(false),
        _ => Err("expected yes or no"),
    }
}
