#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tmq::server::fuzz::janus(input));
