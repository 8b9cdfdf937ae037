//! The secret that the nodes of one cluster share.

use std::{
    fmt,
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    str::FromStr,
    sync::Arc,
};

use crate::{Error, ErrorKind};

/// A 256-bit key that both ends of a connection must prove. As text it is 64 hexadecimal digits.
#[derive(Clone, PartialEq, Eq)]
pub struct ClusterKey([u8; 32]);

impl ClusterKey {
    /// Draws a new key from the operating system.
    pub fn generate() -> Result<Self, Error> {
        random_bytes().map(Self)
    }

    /// Reads a file written by [`save`](Self::save) or `verbline keygen`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        const LONGEST_FILE: u64 = 4096;
        let path = path.as_ref();
        File::open(path)
            .and_then(|file| io::read_to_string(file.take(LONGEST_FILE)))
            .map_err(|cause| Error::new(ErrorKind::Config, cause.to_string()))
            .and_then(|text| text.parse())
            .map_err(|error| error.context(format_args!("cannot read key file {}", path.display())))
    }

    /// Writes a new file that only its owner can read. An existing file is never replaced.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let file = File::options().write(true).create_new(true).mode(0o600).open(path);
        file.and_then(|mut file| {
            writeln!(file, "{}", self.reveal())?;
            file.sync_all()
        })
        .map_err(|cause| {
            let message = format!("cannot create key file {}: {cause}", path.display());
            Error::new(ErrorKind::Config, message)
        })
    }

    /// The key as text, which `parse` reads back. Keep it out of logs and command lines.
    pub fn reveal(&self) -> String {
        hex::encode(self.0)
    }

    pub(crate) fn bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl FromStr for ClusterKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let digits = text.trim_start_matches('\u{feff}').trim();
        let mut key = [0; 32];
        // The decoder's own message would quote part of the secret.
        hex::decode_to_slice(digits, &mut key).map_err(|_| {
            let message = format!(
                "a key is 64 hexadecimal digits and nothing else, and this text of {} characters \
                 is not one; make a key with `verbline keygen`",
                digits.chars().count()
            );
            Error::new(ErrorKind::Config, message)
        })?;
        Ok(Self(key))
    }
}

impl fmt::Debug for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClusterKey(..)")
    }
}

/// The keys that a node accepts, each under a name that handlers can read. It dials with the first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keyring(Vec<(Arc<str>, ClusterKey)>);

impl Keyring {
    /// Adds a key after the others, or replaces the one of that name.
    #[must_use]
    pub fn with(mut self, name: &str, key: ClusterKey) -> Self {
        match self.0.iter_mut().find(|(known, _)| &**known == name) {
            Some((_, old)) => *old = key,
            None => self.0.push((name.into(), key)),
        }
        self
    }

    /// Whether it has no key.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn named(&self) -> &[(Arc<str>, ClusterKey)] {
        &self.0
    }
}

/// One key, named `default`.
impl From<ClusterKey> for Keyring {
    fn from(key: ClusterKey) -> Self {
        Self::default().with("default", key)
    }
}

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| Error::system("draw random bytes", cause))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;

    #[test]
    fn a_saved_key_is_private_and_never_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let key = ClusterKey::generate().unwrap();
        key.save(&path).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(ClusterKey::generate().unwrap().save(&path).is_err());
        assert_eq!(ClusterKey::load(&path).unwrap(), key);
    }

    #[test]
    fn a_key_survives_an_editor() {
        let digits = "a7".repeat(32);
        let upper = digits.to_uppercase();
        for text in [format!("\u{feff}{digits}\r\n"), format!("\n\n  {upper}\t\n\n")] {
            assert_eq!(text.parse::<ClusterKey>().unwrap(), ClusterKey([0xa7; 32]));
        }
    }

    #[test]
    fn a_damaged_key_is_refused_without_being_quoted() {
        for text in [String::new(), "a7".repeat(31), "a7".repeat(33), "a7".repeat(31) + "zz"] {
            let message = text.parse::<ClusterKey>().unwrap_err().to_string();
            assert!(message.contains("64 hexadecimal digits") && !message.contains("a7"));
        }
    }
}
