//! A `tmq serve` process, and a plain client for it.
#![allow(dead_code)]

use crate::support::{PATIENCE, eventually, text};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
    log: Arc<Mutex<String>>,
}

pub fn tmq() -> Command {
    Command::new(env!("CARGO_BIN_EXE_tmq"))
}

fn listener(log: &str, scheme: &str) -> SocketAddr {
    let urls = log.split_whitespace().filter_map(|word| word.split_once("://"));
    urls.into_iter().find(|url| url.0.starts_with(scheme)).expect(log).1.parse().unwrap()
}

/// Something that `scripts/install-tools` has fetched.
pub fn tool(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools").join(path)
}

/// A real Redis: conda-forge's, which is recent, or else the system's.
pub struct Redis {
    pub process: Process,
    pub address: SocketAddr,
    pub is_8_or_later: bool,
    _folder: tempfile::TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_at(free_address(), "")
    }

    pub fn command(address: SocketAddr, first: &[&str], flags: &str) -> Command {
        let mut command = Command::new(
            Some(tool("redis/bin/redis-server")).filter(|it| it.exists()).unwrap_or("redis-server".into()),
        );
        command.args(first).args([
            "--bind",
            "127.0.0.1",
            "--port",
            &address.port().to_string(),
            "--maxclients",
            "19900",
        ]);
        command.args(flags.split_whitespace()).stdout(Stdio::null());
        command
    }

    pub fn start_at(address: SocketAddr, flags: &str) -> Self {
        Self::launch(address, &["--save", ""], flags, tempfile::tempdir().unwrap())
    }

    /// A Sentinel that watches `master` under the name `Main`.
    pub fn sentinel(master: SocketAddr, settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let lines = format!("sentinel monitor Main 127.0.0.1 {} 1\n{settings}\n", master.port());
        std::fs::write(folder.path().join("sentinel.conf"), lines).unwrap();
        Self::launch(free_address(), &["sentinel.conf", "--sentinel"], "", folder)
    }

    fn launch(address: SocketAddr, first: &[&str], flags: &str, folder: tempfile::TempDir) -> Self {
        let process = Process(Self::command(address, first, flags).current_dir(&folder).spawn().unwrap());
        eventually("Redis listens", || TcpStream::connect(address).is_ok());
        let info = Client::connect(address).call(&["INFO", "server"]);
        Self { process, address, is_8_or_later: !info.contains("redis_version:7."), _folder: folder }
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }
}

impl Server {
    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn start(flags: &str) -> Self {
        Self::spawn(tmq().args(["serve", "--listen", "127.0.0.1:0"]).args(flags.split_whitespace()))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut process = Process(command.stderr(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(process.0.stderr.take().unwrap()).lines().map_while(Result::ok);
        let server = Self::await_start(process, &mut lines);
        let sink = server.log.clone();
        std::thread::spawn(move || lines.for_each(|line| sink.lock().unwrap().push_str(&format!("\n{line}"))));
        server
    }

    /// Reads the lines of its log up to the one with its addresses.
    pub fn await_start(process: Process, lines: &mut impl Iterator<Item = String>) -> Self {
        let mut first = String::new();
        while !first.contains("listening on") {
            first = format!("{first}\n{}", lines.next().expect(&first));
        }
        Self { process, address: listener(&first, "redis"), log: Arc::new(Mutex::new(first)) }
    }

    pub fn address_of(&self, scheme: &str) -> SocketAddr {
        listener(&self.log(), scheme)
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    pub fn subscriber(&self, channel: &str) -> Client {
        let mut client = self.connect();
        assert_eq!(client.call(&["SUBSCRIBE", channel]), format!("[subscribe {channel} 1]"));
        client
    }

    pub fn redis_cli(&self) -> Command {
        let mut command = Command::new("redis-cli");
        command.args(["-p", &self.address.port().to_string()]);
        command
    }

    pub fn signal(&self, name: &str) {
        self.process.signal(name);
    }

    pub fn megabytes(&self, figure: &str) -> f64 {
        megabytes(self.pid(), figure)
    }
}

/// `VmRSS` for now, or `VmHWM` for the peak.
pub fn megabytes(pid: u32, figure: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

pub fn request(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
    for word in words.iter().map(AsRef::as_ref) {
        bytes.extend_from_slice(format!("${}\r\n", word.len()).as_bytes());
        bytes.extend_from_slice(word);
        bytes.extend_from_slice(b"\r\n");
    }
    bytes
}

pub fn publish(channel: &str, payload: &[u8]) -> Vec<u8> {
    request(&[b"PUBLISH", channel.as_bytes(), payload])
}

pub enum Frame {
    Line(String),
    Bulk(Vec<u8>),
    List(Vec<Frame>),
}

impl Frame {
    pub fn items(&self) -> &[Self] {
        let Self::List(items) = self else { panic!("not a list: {self}") };
        items
    }

    /// The payload, if this is a plain message of `channel`.
    pub fn payload_on(&self, channel: &str) -> Option<&[u8]> {
        let Self::List(items) = self else { return None };
        let [Self::Bulk(kind), Self::Bulk(name), Self::Bulk(payload)] = &items[..] else { return None };
        (kind == b"message" && name == channel.as_bytes()).then_some(payload)
    }

    pub fn bytes(&self) -> &[u8] {
        let Self::Bulk(bytes) = self else { panic!("not a string: {self}") };
        bytes
    }
}

impl std::fmt::Display for Frame {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Line(line) => f.write_str(line),
            Self::Bulk(bytes) => f.write_str(&text(bytes)),
            Self::List(items) => write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(" ")),
        }
    }
}

pub struct Client(pub BufReader<TcpStream>);

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn call(&mut self, words: &[&str]) -> String {
        self.send(request(words));
        self.reply()
    }

    pub fn reply(&mut self) -> String {
        self.frame().map_or("closed".into(), |frame| frame.to_string())
    }

    /// The next frame, or `None` if the connection ends, between frames or inside one.
    pub fn frame(&mut self) -> Option<Frame> {
        let mut line = Vec::new();
        match self.0.read_until(b'\n', &mut line) {
            Err(error) if error.kind() == ErrorKind::ConnectionReset => return None,
            result => result.unwrap(),
        };
        let (&kind, rest) = line.strip_suffix(b"\r\n")?.split_first().unwrap();
        let rest = text(rest);
        Some(match (kind, rest.parse::<usize>()) {
            (b'$' | b'=', Ok(len)) => {
                let mut bytes = vec![0; len + 2];
                self.0.read_exact(&mut bytes).ok()?;
                assert_eq!(bytes.split_off(len), b"\r\n");
                Frame::Bulk(bytes)
            }
            (b'*' | b'>' | b'%', Ok(len)) => {
                Frame::List((0..if kind == b'%' { 2 * len } else { len }).map(|_| self.frame()).collect::<Option<_>>()?)
            }
            (b'$' | b'*' | b'_', _) => Frame::Line("nil".into()),
            (b'-', _) => Frame::Line(format!("-{rest}")),
            (b'+' | b':', _) => Frame::Line(rest),
            _ => panic!("not a frame: {}", text(&line)),
        })
    }

    /// Whether the connection ends before another byte comes.
    pub fn is_at_end(&mut self) -> bool {
        match self.0.fill_buf() {
            Err(error) if error.kind() == ErrorKind::ConnectionReset => true,
            result => result.unwrap().is_empty(),
        }
    }

    /// Checks that the server closes with nothing more to say.
    #[track_caller]
    pub fn assert_closed(&mut self) {
        assert!(self.is_at_end(), "the server sent {:.200}", text(self.0.buffer()));
    }

    /// The frames up to the connection's end, which must come between two of them.
    pub fn rest(&mut self) -> Vec<Frame> {
        std::iter::from_fn(|| (!self.is_at_end()).then(|| self.frame().expect("the stream ended inside a frame")))
            .collect()
    }

    /// Reads a subscriber's stream to its end: messages of `channel`, and then a notice of loss. Returns the payloads.
    #[track_caller]
    pub fn payloads_before_notice(&mut self, channel: &str) -> Vec<Vec<u8>> {
        let is_message = |frame: &Frame| frame.payload_on(channel).is_some();
        let mut frames = self.rest();
        let notice = frames.split_off(frames.iter().take_while(|frame| is_message(frame)).count());
        assert!(!notice.is_empty(), "no notice came after {} messages", frames.len());
        let late = notice.iter().filter(|frame| is_message(frame)).count();
        assert_eq!(late, 0, "messages came after the notice {}", notice[0]);
        frames.iter().map(|frame| frame.items()[2].bytes().to_vec()).collect()
    }

    /// The payload of the next frame, which must be a message.
    pub fn payload(&mut self) -> Vec<u8> {
        match self.frame() {
            Some(Frame::List(mut items)) if items[0].to_string().ends_with("message") => match items.pop() {
                Some(Frame::Bulk(payload)) => payload,
                _ => panic!("no payload"),
            },
            other => panic!("not a message: {:?}", other.map(|frame| frame.to_string())),
        }
    }
}

/// Lets this process and its children open thousands of sockets.
pub fn allow_many_files() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
}

/// What the command printed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; run `make tools`"));
    assert!(output.status.success(), "{command:?}: {}{}", text(&output.stdout), text(&output.stderr));
    text(&[output.stdout, output.stderr].concat())
}

/// An address that nothing listens on, for a program that cannot choose its own.
pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// A process that ends with this.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, name: &str) {
        succeed(Command::new("sh").args(["-c", &format!("kill -s {name} {}", self.0.id())]));
    }

    /// Time on a processor, of all its threads.
    pub fn cpu_seconds(&self) -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap();
        let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9).sum()
    }
}

/// `tmq serve`, for a test that expects it not to start.
pub fn serve_briefly() -> Command {
    let mut command = Command::new("timeout");
    command.args(["60", env!("CARGO_BIN_EXE_tmq"), "serve"]);
    command
}

/// Why `tmq serve` does not start.
#[track_caller]
pub fn refusal(flags: &[&str]) -> String {
    let output = serve_briefly().args(flags).output().unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    text(&output.stderr)
}

/// Writes a new certificate for loopback, which signs itself, to `cert.pem` and `key.pem`. Returns the flags for it.
pub fn certify(folder: &Path) -> String {
    let words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -out cert.pem -keyout key.pem \
                 -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    succeed(Command::new("openssl").args(words.split_whitespace()).current_dir(folder));
    format!("--tls-cert {0}/cert.pem --tls-key {0}/key.pem", folder.display())
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn nginx() -> Command {
    Command::new(Some(tool("debian/usr/sbin/nginx")).filter(|unpacked| unpacked.exists()).unwrap_or("nginx".into()))
}
