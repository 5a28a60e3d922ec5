#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| photon::internals::fuzzing::handshakes(bytes));
