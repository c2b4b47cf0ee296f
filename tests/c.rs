//! Real C99 and C++17 programs, built with every warning fatal and run under valgrind.

#[path = "support/library.rs"]
mod library;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

fn library_folder() -> &'static Path {
    static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| library::library(&["test", "--test", "c"]));
    LIBRARY.parent().unwrap()
}

#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command
        .env("LD_LIBRARY_PATH", library_folder())
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn build(source: &str) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(source.replace(['/', '.'], "-"));
    let (compiler, standard) = if source.ends_with(".c") { ("cc", "-std=c99") } else { ("c++", "-std=c++17") };
    let mut command = Command::new(compiler);
    command.args([
        standard,
        "-Wall",
        "-Wextra",
        "-Wshadow",
        "-Werror",
        "-pedantic",
        "-g",
        "-O1",
        "-pthread",
        "-Iinclude",
        source,
    ]);
    output(command.arg("-o").arg(&program).arg("-L").arg(library_folder()).args(["-Wl,--as-needed", "-ltmq", "-ldl"]));
    program
}

fn under_valgrind(program: &Path) -> Command {
    let mut command = Command::new("valgrind");
    command
        .args(["--quiet", "--error-exitcode=99", "--leak-check=full", "--fair-sched=yes", "--read-inline-info=no"])
        .arg(program);
    command
}

/// Runs a program at full speed, for real races, and then under valgrind.
fn check(source: &str) -> String {
    let program = build(source);
    let printed = output(&mut Command::new(&program));
    assert_eq!(output(&mut under_valgrind(&program)), printed);
    printed
}

#[test]
fn basics() {
    check("tests/c/basics.c");
}

#[test]
fn callbacks() {
    check("tests/c/callbacks.c");
}

#[test]
fn readers() {
    check("tests/c/readers.c");
}

#[test]
fn cursors() {
    check("tests/c/cursors.c");
}

#[test]
fn server() {
    check("tests/c/server.c");
}

#[test]
fn the_cpp_wrapper() {
    check("tests/c/wrapper.cpp");
}

// These two leave an engine unfreed on purpose, so valgrind would object.

#[test]
fn signals_and_fork() {
    output(&mut Command::new(build("tests/c/guest.c")));
}

#[test]
fn dlopen_and_dlclose() {
    output(&mut Command::new(build("tests/c/dlopen.c")));
}

#[test]
fn the_callbacks_example() {
    assert_eq!(check("bindings/c/examples/callbacks.c"), "two\nthree\n");
}

#[test]
fn the_epoll_example() {
    assert_eq!(check("bindings/c/examples/epoll_reader.c"), "job.progress: half\njob.progress: nearly\njob.done: ok\n");
}

#[test]
fn the_price_feed_example() {
    let mut feed = under_valgrind(&build("bindings/c/examples/price_feed.cpp"));
    let mut feed =
        feed.arg("127.0.0.1:0").env("LD_LIBRARY_PATH", library_folder()).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(feed.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let port = line.strip_prefix("port ").unwrap();
    let mut watcher =
        Command::new("redis-cli").args(["-p", port, "psubscribe", "price.*"]).stdout(Stdio::piped()).spawn().unwrap();
    let seen: Vec<_> =
        BufReader::new(watcher.stdout.as_mut().unwrap()).lines().skip(3).take(4).map(Result::unwrap).collect();
    assert_eq!(output(Command::new("redis-cli").args(["-p", port, "publish", "control", "stop"])), "1\n");
    assert!(feed.wait().unwrap().success());
    watcher.wait().unwrap();
    assert!(seen[..3] == ["pmessage", "price.*", "price.gold"] && seen[3].parse::<u32>().is_ok(), "{seen:?}");
}

#[test]
fn the_programs_in_the_docs() {
    let mut count = 0;
    for page in ["README.md", "docs/c.md"] {
        let text = std::fs::read_to_string(page).unwrap();
        for (language, code) in text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')) {
            if ["c", "cpp"].contains(&language) && code.contains("int main") {
                let source = format!("{}/docs{count}.{language}", env!("CARGO_TARGET_TMPDIR"));
                std::fs::write(&source, code).unwrap();
                let promised = code.lines().find_map(|line| line.split_once("Prints: ")).unwrap().1;
                assert_eq!(check(&source).split_whitespace().collect::<Vec<_>>().join(" "), promised, "{page}");
                count += 1;
            }
        }
    }
    assert!(count >= 2);
}
