//! Settings from outside the program: a TOML file and the environment.

mod table;
#[cfg(test)]
mod tests;
mod value;

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs::File,
    io::{self, Read},
    path::Path,
};

use verbline_core::Error;

use self::{
    table::{SETTINGS, Setting},
    value::{Value, invalid},
};
use crate::Builder;

const PREFIX: &str = "VERBLINE_";
/// Parts of the names of variables that are not settings: those of verbline's tests and tools, and
/// those that Kubernetes makes for a service whose name starts with `verbline`.
const NOT_SETTINGS: [&str; 6] = ["_LAB", "_PEERS", "_SEEDS", "_TEST", "_PORT", "_SERVICE"];
const LARGEST_FILE: u64 = 1 << 20;

type Entries = Vec<(&'static Setting, Value)>;

impl Builder {
    /// Reads settings from a TOML file. They replace those made so far, and later ones replace
    /// them. It is an error if they weaken the security that the code has asked for.
    ///
    /// `docs/settings.md` lists the keys. A relative path starts at the folder of the file.
    pub fn file(self, path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = read(path).map_err(|cause| {
            invalid(format_args!("cannot read settings file {}: {cause}", path.display()))
        })?;
        let entry = |(key, value): (String, Value)| {
            let names = SETTINGS.iter().map(|setting| (setting.name, setting));
            Ok((value.look_up(&key, names)?, value))
        };
        let entries = Value::of_file(&text, path)?.table()?.into_iter().map(entry);
        self.apply(entries.collect::<Result<_, Error>>()?)
    }

    /// Reads the `VERBLINE_*` variables, as [`file`](Self::file) reads a file.
    ///
    /// Without this call, they only fill in at the start what nothing else has set, and never
    /// [`listen`](Self::listen) or [`trusted_network`](Self::trusted_network).
    pub fn environment(self) -> Result<Self, Error> {
        self.variables(env::vars_os())
    }

    /// Reads these names and values in place of the [`environment`](Self::environment), which
    /// the node then leaves alone.
    pub fn variables(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Self, Error> {
        self.has_read_variables = true;
        self.apply(entries_in(variables)?)
    }

    /// Fills in from `variables` what nobody has set, without opening the node to anybody.
    pub(crate) fn inherit(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Self, Error> {
        if std::mem::replace(&mut self.has_read_variables, true) {
            return Ok(self);
        }
        let mut entries = entries_in(variables)?;
        entries.retain(|(setting, _)| {
            let is_set = self.by_code.contains(setting.slot) || self.outside.contains(setting.slot);
            let is_wanted = !is_set && !["listen", "trusted_network"].contains(&setting.slot);
            if !is_wanted {
                let variable = setting.variable();
                tracing::warn!(variable, "ignored a variable, since the program decides that");
            }
            is_wanted
        });
        self.apply(entries)
    }

    fn apply(mut self, entries: Entries) -> Result<Self, Error> {
        let mut filled = BTreeMap::new();
        for (setting, value) in entries {
            if let Some(rival) = filled.insert(setting.slot, setting.name) {
                return Err(value.error(format_args!("{rival} is given too; leave out one")));
            }
            let before = self.clone();
            self.forget(setting.slot);
            self = (setting.apply)(self, &value)?;
            if before.by_code.contains(setting.slot) && self.is_less_secure_than(&before) {
                return Err(value.error("this would undo what the program demands; leave it out"));
            }
            self.by_code = before.by_code;
            self.outside.insert(setting.slot);
        }
        Ok(self)
    }

    fn is_less_secure_than(&self, other: &Self) -> bool {
        (other.settings.require_encryption && !self.settings.require_encryption)
            || (self.settings.tcp_fallback && !other.settings.tcp_fallback)
            || (self.trusted_network && !other.trusted_network)
            || self.keys != other.keys
    }
}

impl Setting {
    fn variable(&self) -> String {
        format!("{PREFIX}{}", self.name.to_uppercase())
    }
}

fn read(path: &Path) -> io::Result<String> {
    let text = io::read_to_string(File::open(path)?.take(LARGEST_FILE + 1))?;
    if text.len() as u64 > LARGEST_FILE {
        return Err(io::Error::other("it is over 1 MiB"));
    }
    Ok(text)
}

/// An empty variable counts as unset.
fn entries_in(
    variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
) -> Result<Entries, Error> {
    let known = Vec::from_iter(SETTINGS.iter().map(|setting| (setting.variable(), setting)));
    let mut entries = Vec::new();
    for (name, text) in variables {
        let (name, text) = (name.into(), text.into());
        let name = name.to_string_lossy();
        let is_ours = known.iter().any(|(variable, _)| variable.eq_ignore_ascii_case(&name))
            || name.starts_with(PREFIX) && !NOT_SETTINGS.iter().any(|part| name.contains(part));
        if is_ours && !text.is_empty() {
            let value = Value::of_variable(&name, &text)?;
            let names = known.iter().map(|(variable, setting)| (&**variable, *setting));
            entries.push((value.look_up(&name, names)?, value));
        }
    }
    Ok(entries)
}
