//! `include/tmq.h` is what cbindgen makes of the source. `make header` rewrites it.

use std::fs;

#[test]
fn the_header_is_current() {
    let mut config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    config.header = Some(fs::read_to_string("bindings/c/preamble.h").unwrap().trim_end().into());
    let versions = [
        ("_MAJOR", env!("CARGO_PKG_VERSION_MAJOR")),
        ("_MINOR", env!("CARGO_PKG_VERSION_MINOR")),
        ("_PATCH", env!("CARGO_PKG_VERSION_PATCH")),
        ("", concat!('"', env!("CARGO_PKG_VERSION"), '"')),
    ];
    for (suffix, value) in versions {
        config.after_includes.get_or_insert_default().push_str(&format!("\n#define TMQ_VERSION{suffix} {value}"));
    }
    // In the order in which a newcomer needs them.
    let files = [
        "status",
        "engine",
        "boundary",
        "push",
        "message",
        "subscribe",
        "reader",
        "poll",
        "channel",
        "server",
        "logging",
    ];
    let builder =
        files.iter().fold(cbindgen::Builder::new(), |builder, file| builder.with_src(format!("src/ffi/{file}.rs")));
    let mut header = Vec::new();
    builder.with_config(config).generate().unwrap().write(&mut header);
    let header = String::from_utf8(header).unwrap().replace("18446744073709551615ull", "UINT64_MAX");
    if std::env::var_os("WRITE_HEADER").is_some() {
        fs::write("include/tmq.h", &header).unwrap();
    }
    assert!(fs::read_to_string("include/tmq.h").unwrap() == header, "include/tmq.h is stale: run `make header`");
}
