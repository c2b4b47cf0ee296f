//! A blocking connection to a server, in RESP2.

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::time::Duration;
use tmq::server::Secret;

#[derive(clap::Args, Clone)]
pub(crate) struct Address {
    /// The server: HOST:PORT, a port, rediss://HOST:PORT for TLS, or the path of a Unix socket
    #[arg(long, short, env = "TMQ_SERVER", value_name = "ADDR", default_value = "127.0.0.1:6379")]
    server: String,
    /// The server's password, or a token
    #[arg(long, env = "TMQ_PASSWORD", hide_env_values = true)]
    password: Option<Secret>,
    /// A file with that
    #[arg(long, env = "TMQ_PASSWORD_FILE", value_name = "PATH")]
    password_file: Option<PathBuf>,
}

type Halves = (Box<dyn Read>, Box<dyn Write + Send>);

impl Address {
    pub(crate) fn connect(&self) -> io::Result<(Requests, Replies)> {
        if self.server.contains("://") && self.server.contains('@') {
            return Err(io::Error::new(REFUSED, "give the password with --password, not in the address"));
        }
        let (reader, writer) = self.open().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot connect to {}: {error}", self.server.trim()))
        })?;
        let mut requests = Requests(BufWriter::with_capacity(1 << 16, writer));
        let mut replies = Replies(BufReader::with_capacity(1 << 16, reader));
        if let Some(password) = Secret::read(self.password.as_ref(), self.password_file.as_deref(), "--password")? {
            requests.send(&[b"AUTH", b"default", password.as_bytes()])?;
            replies.read()?;
        }
        Ok((requests, replies))
    }

    fn open(&self) -> io::Result<Halves> {
        let text = self.server.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        let (scheme, authority) = (scheme.to_ascii_lowercase(), rest.split('/').next().unwrap_or(rest));
        let has_port = authority.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let text = &match &*scheme {
            "" | "redis" | "rediss" if has_port => authority.to_owned(),
            "redis" | "rediss" => format!("{authority}:6379"),
            "" | "unix" => rest.to_owned(),
            _ => return Err(io::Error::new(REFUSED, "the address must be redis://, rediss:// or unix://")),
        };
        let socket = Self::socket(text)?;
        if scheme != "rediss" {
            return Ok((Box::new(socket.try_clone()?), Box::new(socket)));
        }
        let (reader, writer) = crate::tls::connect(socket, text.rsplit_once(':').map_or(&**text, |(host, _)| host))?;
        Ok((Box::new(reader), Box::new(writer)))
    }

    fn socket(text: &str) -> io::Result<Socket> {
        if text.contains('/') || std::fs::metadata(text).is_ok_and(|file| file.file_type().is_socket()) {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            return socket.connect(&SockAddr::unix(text)?).map(|()| socket);
        }
        let address = tmq::server::parse_address(text).map_err(io::Error::other)?;
        let (socket, patience) =
            (Socket::new(Domain::for_address(address), Type::STREAM, None)?, Duration::from_secs(5));
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(patience).with_interval(patience).with_retries(3))?;
        socket.connect_timeout(&address.into(), patience).map(|()| socket)
    }
}

pub(crate) struct Requests(pub(crate) BufWriter<Box<dyn Write + Send>>);

impl Requests {
    /// It is sent with the next flush.
    pub(crate) fn add(&mut self, words: &[&[u8]]) -> io::Result<()> {
        write!(self.0, "*{}\r\n", words.len())?;
        words.iter().try_for_each(|word| {
            write!(self.0, "${}\r\n", word.len())
                .and_then(|()| self.0.write_all(word))
                .and_then(|()| self.0.write_all(b"\r\n"))
        })
    }

    pub(crate) fn send(&mut self, words: &[&[u8]]) -> io::Result<()> {
        self.add(words).and_then(|()| self.0.flush())
    }
}

pub(crate) struct Replies(BufReader<Box<dyn Read>>);

/// The kind of error that stands for the server's refusal, which trying again would not change.
pub(crate) const REFUSED: io::ErrorKind = io::ErrorKind::InvalidInput;

impl Replies {
    /// Whether the next read may have to wait.
    pub(crate) fn is_drained(&self) -> bool {
        self.0.buffer().is_empty()
    }

    /// The next reply, as its strings and numbers in order, without the arrays around them.
    pub(crate) fn read(&mut self) -> io::Result<Vec<Vec<u8>>> {
        let (mut items, mut missing, mut line) = (Vec::new(), 1usize, Vec::new());
        let closed = || io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection");
        while missing > 0 {
            missing -= 1;
            line.clear();
            self.0.by_ref().take(1 << 16).read_until(b'\n', &mut line)?;
            let (kind, text) = line.strip_suffix(b"\r\n").and_then(<[u8]>::split_first).ok_or_else(closed)?;
            let len = str::from_utf8(text).ok().and_then(|text| text.parse::<u32>().ok());
            match (kind, len) {
                (b'*', Some(len)) => missing += len as usize,
                (b'$', Some(len)) => {
                    let mut bytes = Vec::with_capacity((len as usize).min(1 << 16) + 2);
                    if self.0.by_ref().take(u64::from(len) + 2).read_to_end(&mut bytes)? < len as usize + 2 {
                        return Err(closed());
                    }
                    bytes.truncate(len as usize);
                    items.push(bytes);
                }
                (b'+' | b':', _) => items.push(text.into()),
                (b'-', _) => {
                    let text = String::from_utf8_lossy(text);
                    let kind = if text.starts_with("TRYAGAIN ") { io::ErrorKind::ResourceBusy } else { REFUSED };
                    return Err(io::Error::new(kind, text.trim_start_matches("ERR ").to_owned()));
                }
                _ => return Err(io::Error::new(REFUSED, "the server does not speak the Redis protocol")),
            }
        }
        Ok(items)
    }
}
