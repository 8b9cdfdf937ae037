//! Sizes, times and rates, as people write and read them.

use std::time::Duration;

use crate::payload::LARGEST;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Reads a payload size such as `32`, `4K` or `1MiB`.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match &*text[digits.len()..].to_ascii_lowercase() {
        "" | "b" => Some(1),
        "k" | "kib" => Some(KIB),
        "m" | "mib" => Some(MIB),
        _ => None,
    };
    unit.and_then(|unit| digits.parse::<usize>().ok()?.checked_mul(unit))
        .filter(|&bytes| bytes <= LARGEST)
        .ok_or_else(|| format!("give 0 to {} in bytes, K or M, such as 32 or 4K", size(LARGEST)))
}

/// Reads a positive number of seconds.
pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    const LONGEST: f64 = 365.0 * 24.0 * 3600.0;
    let seconds = text.parse().ok().filter(|&seconds| 0.0 < seconds && seconds <= LONGEST);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "give seconds above 0 and up to a year, such as 0.5".into())
}

pub fn size(bytes: usize) -> String {
    match bytes {
        MIB.. if bytes.is_multiple_of(MIB) => format!("{} MiB", bytes / MIB),
        KIB.. if bytes.is_multiple_of(KIB) => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} B"),
    }
}

pub fn time(nanoseconds: f64) -> String {
    scaled(nanoseconds, ["ns", "us", "ms", "s"])
}

pub fn count(number: f64) -> String {
    scaled(number, ["", "k", "M", "G"])
}

pub fn bandwidth(bytes_per_s: f64) -> String {
    scaled(bytes_per_s, ["B/s", "kB/s", "MB/s", "GB/s"])
}

/// Three significant digits, in units that are each 1,000 times the last.
fn scaled(mut value: f64, units: [&str; 4]) -> String {
    let mut step = 0;
    while value >= 999.5 && step + 1 < units.len() {
        (value, step) = (value / 1000.0, step + 1);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", units[step]).trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_suffixes_up_to_the_limit() {
        for (text, bytes) in [("0", 0), ("33B", 33), ("4k", 4096), ("256MiB", LARGEST)] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "K", "-1", "1.5K", "1G", "1é", "268435457", "18446744073709551615M"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rounding_never_shows_a_fourth_digit() {
        let shown = [9.996, 99.96, 999.4, 999.6, 5e12].map(time);
        assert_eq!(shown, ["10.0 ns", "100 ns", "999 ns", "1.00 us", "5000 s"]);
    }
}
