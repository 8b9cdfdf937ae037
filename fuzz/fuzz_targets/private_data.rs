#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbline_fuzz::any_private_data::check(bytes);
});
