#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = verbline_fuzz::handshake::check(bytes);
});
