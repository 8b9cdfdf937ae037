//! A key file with anything in it.

use std::io::Write;

use verbline_core::{ClusterKey, ErrorKind};

/// Returns whether the file held a key.
pub fn check(bytes: &[u8]) -> bool {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(4096)]);
    match ClusterKey::load(file.path()) {
        Ok(key) => {
            let visible = text.replace(|it: char| it.is_whitespace() || it == '\u{feff}', "");
            assert_eq!(visible.to_lowercase(), key.reveal());
            true
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Config);
            let message = error.to_string().replace(&*file.path().to_string_lossy(), "");
            let mut runs = message.split(|it: char| !it.is_ascii_hexdigit());
            assert!(runs.all(|run| run.len() < 8), "it may quote the key: {message}");
            false
        }
    }
}
