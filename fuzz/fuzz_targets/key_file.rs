#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = verbline_fuzz::key_file::check(bytes);
});
