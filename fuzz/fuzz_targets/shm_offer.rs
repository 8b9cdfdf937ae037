#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = verbline_fuzz::scribbler::check_offer(bytes);
});
