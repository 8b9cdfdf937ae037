//! What the nodes of this process log, at every level. Tests share it, so each looks for words of
//! its own.

use std::{
    io,
    sync::{Mutex, Once},
};

use super::until;

static TEXT: Mutex<String> = Mutex::new(String::new());

struct Sink;

impl io::Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        TEXT.lock().unwrap().push_str(&String::from_utf8_lossy(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn capture() {
    static START: Once = Once::new();
    let all = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_ansi(false);
    START.call_once(|| all.with_writer(|| Sink).init());
}

pub fn text() -> String {
    TEXT.lock().unwrap().clone()
}

/// Waits for a line that has all these parts.
pub async fn until_logged(parts: &[&str]) {
    let is_it = |line: &str| parts.iter().all(|part| line.contains(part));
    until(&format!("{parts:?} is logged"), || TEXT.lock().unwrap().lines().any(is_it)).await;
}
