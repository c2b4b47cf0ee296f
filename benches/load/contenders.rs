//! The servers that are compared, and their settings. All else is at its default.

use crate::server::{Process, Redis, certify, free_address, nginx, succeed, tmq, tool};
use crate::support::eventually;
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Contender {
    Tmq,
    /// It has credentials, and its clients show a token.
    TmqWithTokens,
    /// Its Redis shares its cores.
    TmqOnBackplane,
    Redis,
    Valkey,
    Nats,
    Bun,
    Nchan,
    Bare,
}

const SECRET: &str = "0123456789abcdef0123456789abcdef";

#[derive(Clone, Copy)]
pub struct Setting {
    pub cores: &'static str,
    pub has_tls: bool,
    pub tmq_flags: &'static str,
}

pub struct Running {
    pub contender: Contender,
    pub process: Process,
    /// For its main protocol, for HTTP, and for Janus.
    pub address: SocketAddr,
    pub http: SocketAddr,
    pub janus: SocketAddr,
    pub token: Option<String>,
    pub folder: tempfile::TempDir,
    _backplane: Option<Redis>,
}

pub fn pin(pid: u32, cores: &str) {
    succeed(Command::new("taskset").args(["-a", "-p", "-c", cores, &pid.to_string()]));
}

fn nchan_settings(address: SocketAddr) -> String {
    let paths =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};")).concat();
    format!(
        "load_module {}; daemon off; master_process off; pid pid; events {{ worker_connections 19900; }}
         http {{ access_log off; {paths} keepalive_requests 1000000000; tcp_nodelay on;
           nchan_message_buffer_length 4096; nchan_message_timeout 60s; nchan_shared_memory_size 256m;
           server {{ listen {address} backlog=4096;
             location ~ /sub/(.*) {{ nchan_subscriber; nchan_channel_id $1; nchan_subscriber_first_message newest; }}
             location ~ /pub/(.*) {{ nchan_publisher; nchan_channel_id $1; }} }} }}",
        tool("debian/usr/lib/nginx/modules/ngx_nchan_module.so").display()
    )
}

impl Contender {
    pub fn is_tmq(self) -> bool {
        matches!(self, Self::Tmq | Self::TmqWithTokens | Self::TmqOnBackplane)
    }

    pub fn name(self) -> String {
        match self {
            Self::Tmq => "tmq".into(),
            Self::TmqWithTokens => "tmq with tokens".into(),
            Self::TmqOnBackplane => "tmq on a backplane".into(),
            Self::Nats => "NATS".into(),
            Self::Bare => "bare".into(),
            other => format!("{other:?}"),
        }
    }

    pub fn start(self, Setting { cores, has_tls, tmq_flags }: Setting) -> Running {
        let (folder, [address, http, janus]) = (tempfile::tempdir().unwrap(), free_addresses());
        let (port, tls) = (address.port(), if has_tls { certify(folder.path()) } else { String::new() });
        let backplane = (self == Self::TmqOnBackplane).then(Redis::start).inspect(|redis| pin(redis.pid(), cores));
        let redis_flags = match has_tls {
            true => format!(
                "--port 0 --tls-port {port} --tls-auth-clients no --tls-cert-file cert.pem --tls-key-file key.pem"
            ),
            false => format!("--port {port}"),
        } + " --bind 127.0.0.1 --maxclients 19900 --save ''";
        let ours = format!("serve --listen {address} --http {http} --janus {janus} --heartbeat 1h {tls} {tmq_flags}");
        let (program, flags) = match self {
            Self::Tmq => (tmq(), ours),
            Self::TmqWithTokens => (tmq(), format!("{ours} --jwt-secret {SECRET}")),
            Self::TmqOnBackplane => (tmq(), format!("{ours} --backplane {}", backplane.as_ref().unwrap().address)),
            Self::Redis => (Command::new(tool("redis/bin/redis-server")), redis_flags),
            Self::Valkey => (Command::new(tool("valkey/bin/valkey-server")), redis_flags),
            Self::Nats => (Command::new(tool("debian/usr/sbin/nats-server")), "-c settings".into()),
            Self::Bun => {
                (Command::new(tool("bun/node_modules/@oven/bun-linux-x64/bin/bun")), format!("settings.js {port}"))
            }
            Self::Nchan => (nginx(), "-e stderr -p . -c settings".into()),
            Self::Bare => (Command::new(std::env::current_exe().unwrap()), format!("bare {address}")),
        };
        let settings =
            if self == Self::Nats { format!("listen: {address}\nmax_payload: 16MB") } else { nchan_settings(address) };
        std::fs::write(folder.path().join("settings"), settings).unwrap();
        std::fs::write(folder.path().join("settings.js"), include_str!("bun.js")).unwrap();
        let mut command = Command::new("taskset");
        command
            .args(["-c", cores])
            .arg(program.get_program())
            .args(flags.split_whitespace().map(|word| word.trim_matches('\'')));
        let log = folder.path().join("log");
        command.current_dir(&folder).stdout(Stdio::null()).stderr(std::fs::File::create(&log).unwrap());
        let mut process = Process(command.spawn().unwrap());
        eventually("it listens", || {
            let has_ended = process.0.try_wait().unwrap().is_some();
            assert!(!has_ended, "{self:?} did not start: {}", std::fs::read_to_string(&log).unwrap());
            TcpStream::connect(address).is_ok()
        });
        let grant = ["user.42.*", "chat.*", "room.*"].map(|glob| ["--publish", glob, "--subscribe", glob]).concat();
        let sign = || succeed(tmq().args(["token", "--jwt-secret", SECRET]).args(&grant)).trim().into();
        let (token, http) = ((self == Self::TmqWithTokens).then(sign), if self.is_tmq() { http } else { address });
        Running { contender: self, process, address, http, janus, token, folder, _backplane: backplane }
    }
}

fn free_addresses() -> [SocketAddr; 3] {
    let all = [(); 3].map(|()| free_address());
    if all[0] == all[1] || all[1] == all[2] || all[0] == all[2] { free_addresses() } else { all }
}
