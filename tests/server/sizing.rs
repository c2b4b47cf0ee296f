//! Defaults in a container. The server runs in a mount namespace of its own, where the test's files stand for
//! the cgroup and for a host of 64 cores.

use crate::server::*;
use crate::support::*;
use std::fs;
use std::process::Command;

const MIB: u64 = 1 << 20;

/// A cgroup hierarchy: the process's lines in `/proc/self/cgroup`, which part is mounted, and as what.
struct Layout(&'static str, &'static str, &'static str);

const V2: Layout = Layout("0::/\n", "/", "cgroup2 cgroup2 rw");

fn start(Layout(groups, root, kind): Layout, files: &[(&str, &str)], flags: &str) -> Server {
    let folder = tempfile::tempdir().unwrap();
    let mount_point = folder.path().join("control groups");
    for (name, content) in files {
        fs::create_dir_all(mount_point.join(name).parent().unwrap()).unwrap();
        fs::write(mount_point.join(name), format!("{content}\n")).unwrap();
    }
    let escaped = mount_point.display().to_string().replace(' ', "\\040");
    let mounts = format!("1 0 8:1 / / rw - ext4 /dev/root rw\n2 1 0:2 {root} {escaped} rw shared:9 - {kind}\n");
    let cores = "#include <sched.h>\n#include <string.h>\n\
                 int sched_getaffinity(pid_t p, size_t n, cpu_set_t *s) { memset(s, 0, n); memset(s, 255, 8); return 0; }";
    for (name, content) in
        [("cgroup", groups), ("mountinfo", &mounts), ("meminfo", "MemTotal: 67108864 kB\n"), ("cores.c", cores)]
    {
        fs::write(folder.path().join(name), content).unwrap();
    }
    let script = format!(
        "set -e; cc -shared -fPIC cores.c -o cores.so; mount -t tmpfs none /sys/fs/cgroup
         mount --bind meminfo /proc/meminfo; mount --bind cgroup /proc/$$/cgroup; mount --bind mountinfo /proc/$$/mountinfo
         LD_PRELOAD=$PWD/cores.so exec $0 serve --listen 0 {flags}"
    );
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", &script, env!("CARGO_BIN_EXE_tmq")]);
    Server::spawn(command.current_dir(&folder))
}

fn limited_to(mebibytes: u64, flags: &str) -> Server {
    start(V2, &[("memory.max", &(mebibytes * MIB).to_string())], flags)
}

/// Threads, and `max-memory`, `max-buffers` and `max-message` in MiB, and `max-connections`.
fn limits(server: &Server) -> [u64; 5] {
    let log = server.log();
    let line = log.lines().find(|line| line.contains("listening on")).unwrap();
    [" with ", "max-memory=", "max-buffers=", "max-message=", "max-connections="].map(|label| {
        line.split_once(label).unwrap().1.split(' ').next().unwrap().trim_end_matches("MiB").parse().unwrap()
    })
}

/// The sum in `docs/operations.md`.
fn assert_fits(server: &Server, mebibytes: u64, per_connection: u64) {
    let [threads, history, buffers, message, connections] = limits(server);
    let sum = (history + buffers) * MIB * 5 / 4 + (threads * (8 + 4 * message.min(history)) + 16) * MIB;
    let fits = sum + connections * per_connection <= mebibytes * MIB;
    assert!(fits && !server.log().contains("WARN"), "{}", server.log());
}

#[test]
fn the_limit_is_found_in_either_version_and_in_an_ancestor() {
    let (gibibyte, none, v1) = ("1073741824", "9223372036854771712", "cgroup cgroup rw,memory");
    let nested = || Layout("0::/system.slice/tmq.service\n", "/", V2.2);
    for (layout, files) in [
        (V2, &[("memory.max", gibibyte)][..]),
        (nested(), &[("system.slice/memory.max", gibibyte), ("system.slice/tmq.service/memory.max", "max")]),
        (nested(), &[("system.slice/tmq.service/memory.high", gibibyte), ("other.slice/memory.max", "1")]),
        (Layout("5:cpu:/\n4:memory:/docker/a\n0::/\n", "/docker/a", v1), &[("memory.limit_in_bytes", gibibyte)]),
        (
            Layout("4:memory:/a/b\n", "/", v1),
            &[
                ("memory.limit_in_bytes", none),
                ("a/memory.limit_in_bytes", gibibyte),
                ("a/b/memory.limit_in_bytes", none),
            ],
        ),
    ] {
        let server = start(layout, files, "");
        assert_eq!(limits(&server), [2, 128, 304, 32, 100_000], "{files:?}");
        assert_contains(server.log(), "using 2 of 64 cores, to fit in 1024MiB");
    }
    assert_eq!(limits(&start(V2, &[("memory.max", "max")], "")), [64, 256, 16384, 32, 100_000]);
}

#[test]
fn the_defaults_are_those_in_the_docs_and_fit() {
    let page = fs::read_to_string("docs/operations.md").unwrap();
    let table = page.lines().skip_while(|line| !line.starts_with("| Memory, MiB |")).skip(2);
    let rows: Vec<_> = table.take_while(|line| line.starts_with('|')).collect();
    assert!(!rows.is_empty(), "the docs have no table of defaults");
    for row in rows {
        let numbers: Vec<u64> = row.split('|').filter_map(|cell| cell.trim().replace(',', "").parse().ok()).collect();
        let server = limited_to(numbers[0], "");
        assert_eq!(limits(&server), numbers[1..], "{row}");
        assert_fits(&server, numbers[0], 2 << 10);
    }
}

#[test]
fn flags_are_kept_and_the_defaults_make_room_for_them() {
    let folder = tempfile::tempdir().unwrap();
    assert_fits(&limited_to(1024, &certify(folder.path())), 1024, 64 << 10);
    for (flags, index, given) in [
        ("--threads 16", 0, 16),
        ("--max-memory 300mb", 1, 300),
        ("--max-buffers 256mb", 2, 256),
        ("--max-message 1mb", 3, 1),
        ("--max-connections 10", 4, 10),
    ] {
        let server = limited_to(1024, flags);
        assert_eq!(limits(&server)[index], given);
        assert_fits(&server, 1024, 2 << 10);
    }
    let too_much = limited_to(1024, "--max-memory 2gb");
    assert_eq!(limits(&too_much)[1], 2048);
    assert_eq!(limits(&too_much)[3], 32);
    assert_contains(too_much.log(), "this process may use only 1024MiB");
}
