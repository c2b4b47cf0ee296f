//! The protocol of Janus, also called hotwheels. A client's frames end with byte 0, the server's with byte 1.

use super::json;
use crate::server::session::{Cue, Encoder, Encoding, Protocol, Session};
use crate::{Message, NOW, Origin, Timestamp, mark};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Deserialize;
use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::time::Duration;

const END_OF_CLIENT_FRAME: u8 = 0;
const END_OF_SERVER_FRAME: u8 = 1;
const HEARTBEAT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Janus {
    /// Bytes of the frame or object in hand that have been searched for its end.
    searched: usize,
    /// Set after the frame `PUBLISH`.
    object: Option<Nesting>,
}

/// Enough of JSON to see where an object ends, whichever way it is cut into pieces.
#[derive(Default)]
struct Nesting {
    depth: u32,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Whether `byte` is the last of the object, or shows that there is none.
    fn ends_with(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' if self.in_string => self.escaped = true,
            b'"' if self.depth > 0 => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b'{' => self.depth += 1,
            b'}' if self.depth > 1 => self.depth -= 1,
            _ => return byte == b'}' || (self.depth == 0 && !byte.is_ascii_whitespace()),
        }
        false
    }
}

#[derive(Deserialize)]
#[serde(tag = "action", content = "data", rename_all = "lowercase")]
enum Request {
    Subscribe(String),
    Unsubscribe(String),
}

#[derive(Deserialize)]
struct Published<'a> {
    #[serde(borrow)]
    topic: Cow<'a, str>,
}

type Refusal = Box<dyn std::error::Error>;

impl Protocol for Janus {
    fn act(&mut self, session: &mut Session<'_>, cue: Cue<'_>) -> usize {
        match cue {
            Cue::Opened => {
                begin_object(session.engine().latest(), session.out);
                let token = [(); 2].map(|()| RandomState::new().hash_one(session.id()));
                send(session, &format!(r#""token":"{:016x}{:016x}"}}"#, token[0], token[1]));
                session.set_alarm(Some(HEARTBEAT));
            }
            Cue::Alarm => {
                let left = HEARTBEAT.checked_sub(session.transport().silence()).filter(|left| !left.is_zero());
                if left.is_none() && !session.has_unsent_replies() {
                    send(session, "PING");
                }
                session.set_alarm(left.or(Some(HEARTBEAT)));
            }
            Cue::Input(input) => {
                return self.receive(session, input).unwrap_or_else(|cause| {
                    // The protocol has no way to say why.
                    log_limited!(
                        Warn,
                        "closing Janus client {}: {}",
                        session.transport().peer_address(),
                        cause.to_string().escape_debug().take(200).collect::<String>()
                    );
                    session.close();
                    0
                });
            }
            Cue::PollEnded(_) | Cue::Lost(_) | Cue::Ending(_) => {}
        }
        0
    }
}

impl Janus {
    fn receive(&mut self, session: &mut Session<'_>, input: &[u8]) -> Result<usize, Refusal> {
        let (limits, mut used) = (session.engine().config(), 0);
        while !session.must_stop() {
            let (rest, searched) = (&input[used..], std::mem::take(&mut self.searched));
            let end = match &mut self.object {
                Some(nesting) => rest[searched..].iter().position(|&byte| nesting.ends_with(byte)),
                None => rest[searched..].iter().position(|&byte| byte == END_OF_CLIENT_FRAME),
            };
            let len = end.map_or(rest.len(), |end| searched + end + 1);
            if self.object.is_some() {
                limits.check_message(len)?;
            } else if len > limits.max_name.saturating_mul(6).saturating_add(1024) {
                return Err("a frame is longer than any that max-name allows".into());
            }
            if end.is_none() {
                self.searched = len;
                break;
            }
            session.count_requests(1);
            if self.object.is_some() {
                publish(session, rest[..len].trim_ascii())?;
            } else {
                self.frame(session, rest[..len - 1].trim_ascii())?;
            }
            used += len;
        }
        Ok(used)
    }

    fn frame(&mut self, session: &mut Session<'_>, frame: &[u8]) -> Result<(), Refusal> {
        match frame {
            b"" | b"<regular-socket/>" | b"PING" | b"PONG" => {}
            b"PUBLISH" => self.object = Some(Nesting::default()),
            _ => match serde_json::from_slice(frame)? {
                Request::Subscribe(topic) => {
                    session.subscribe(&mut [((&topic).into(), NOW)], Encoding::of(&FRAMES))?;
                    send(session, "ACK");
                }
                Request::Unsubscribe(topic) => session.unsubscribe((&topic).into()),
            },
        }
        Ok(())
    }
}

fn publish(session: &mut Session<'_>, object: &[u8]) -> Result<(), Refusal> {
    let Published { topic } = serde_json::from_str(str::from_utf8(object)?)?;
    session.publish(topic.as_bytes().into(), mark::JANUS_OBJECT, object, ());
    session.close();
    Ok(())
}

fn send(session: &mut Session<'_>, text: &str) {
    session.out.extend_from_slice(text.as_bytes());
    session.out.push(END_OF_SERVER_FRAME);
}

/// An object's brace and its first member, the time as Erlang's `now()` gives it.
fn begin_object(timestamp: Timestamp, to: &mut Vec<u8>) {
    let (seconds, micro) = (timestamp / 1_000_000_000, timestamp / 1000 % 1_000_000);
    // Writing to a vector cannot fail.
    let _ = write!(to, r#"{{"timestamp":[{},{},{micro}],"#, seconds / 1_000_000, seconds % 1_000_000);
}

/// Messages as frames that end with this byte.
struct Frames(u8);

static FRAMES: Frames = Frames(END_OF_SERVER_FRAME);

impl Encoder for Frames {
    fn message(&self, origin: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>) {
        begin_object(message.timestamp, to);
        match message.data {
            // Any program in this process can set the mark, so it is not trusted to end the frame.
            [b'{', members @ ..] if message.mark == mark::JANUS_OBJECT && !members.contains(&self.0) => {
                to.extend_from_slice(members)
            }
            data => {
                to.extend_from_slice(br#""topic":"#);
                json::string(to, &String::from_utf8_lossy(origin.channel));
                let _ = write!(to, r#","event":"message","message_id":"{}","data":"#, message.timestamp);
                match json::as_text(data) {
                    Some(text) => json::string(to, text),
                    None => _ = write!(to, r#"null,"data_base64":"{}""#, BASE64_STANDARD.encode(data)),
                }
                to.push(b'}');
            }
        }
        to.push(self.0);
    }
}
