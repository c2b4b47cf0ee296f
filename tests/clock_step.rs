//! A step of the wall clock changes neither order nor age. libfaketime makes the steps.

mod support;

use std::process::Command;
use std::time::{Duration, Instant, SystemTime};
use support::*;
use tmq::{Config, Engine, NOW, OLDEST};

const MAX_AGE: Duration = Duration::from_secs(3);

#[test]
fn the_wall_clock_steps_back_and_then_forward() {
    let Ok(offset_file) = std::env::var("FAKETIME_TIMESTAMP_FILE") else { return run_again_under_libfaketime() };
    let engine = Engine::new(Config { max_age: MAX_AGE, ..Config::default() }).unwrap();
    let mut reader = engine.reader();
    reader.subscribe("a", NOW).unwrap();
    let (wall, started, mut cursor) = (SystemTime::now(), Instant::now(), engine.now("a").unwrap());
    for minutes in [0, -30, 90] {
        std::fs::write(&offset_file, format!("{minutes:+}m")).unwrap();
        let stepped = SystemTime::now()
            .duration_since(wall)
            .map_or_else(|back| -back.duration().as_secs_f64(), |on| on.as_secs_f64());
        assert_eq!((stepped / 60.0).round() as i32, minutes);
        engine.push("a", minutes.to_string()).unwrap();
        engine.expire();
        let polled = engine.poll("a", cursor, 10).unwrap();
        assert_eq!((polled.gap, texts(&polled)), (None, vec![minutes.to_string()]));
        cursor = polled.cursor;
    }
    assert_eq!(drain(&mut reader), ["0", "-30", "90"]);
    eventually("the history expires", || engine.poll("a", OLDEST, 10).unwrap().len() < 3);
    assert!(started.elapsed() >= MAX_AGE);
}

fn run_again_under_libfaketime() {
    let offset_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&offset_file, "+0").unwrap();
    // The wrapper knows where the library is. Its own offset would override the file's.
    let mut command = Command::new("faketime");
    command.args(["-m", "--exclude-monotonic", "-f", "+0", "env", "-u", "FAKETIME", "FAKETIME_NO_CACHE=1"]);
    let output = command
        .arg(std::env::current_exe().unwrap())
        .env("FAKETIME_TIMESTAMP_FILE", offset_file.path())
        .output()
        .unwrap();
    assert!(text(&output.stdout).contains("1 passed"), "{}{}", text(&output.stdout), text(&output.stderr));
}
