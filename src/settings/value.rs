//! A value from a file or a variable, which knows where it was written.

use std::{ffi::OsStr, fmt::Display, path::Path, rc::Rc, str::FromStr, time::Duration};

use bytesize::ByteSize;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};
use verbline_core::{ClusterKey, Error, ErrorKind};

/// A run of this many hexadecimal digits may be part of a key.
const SHORTEST_SECRET: usize = 16;

#[derive(Clone)]
pub(super) struct Value {
    source: Rc<Source>,
    /// Where in the source it starts.
    offset: usize,
    /// The variable, or the dotted key.
    name: String,
    form: Form,
}

/// A variable has neither path nor text.
#[derive(Default)]
struct Source {
    path: Option<Box<Path>>,
    text: String,
}

#[derive(Clone)]
enum Form {
    /// Numbers and switches too, so that a file and a variable are read by the same code.
    Text(String),
    List(Vec<Value>),
    /// In the order written.
    Table(Vec<(String, Value)>),
}

impl Value {
    pub(super) fn of_file(text: &str, path: &Path) -> Result<Self, Error> {
        let source = Rc::new(Source { path: Some(path.into()), text: text.into() });
        let root = Self { source, offset: 0, name: String::new(), form: Form::Table(Vec::new()) };
        match DeTable::parse(text) {
            Ok(table) => Ok(Self { form: root.table_of(table.get_ref()), ..root }),
            // The parser's full report quotes the line, which may hold a secret.
            Err(cause) => {
                let offset = cause.span().map_or(0, |span| span.start);
                Err(Self { offset, ..root }.error(format_args!("not TOML: {}", cause.message())))
            }
        }
    }

    /// Plain text, unless it is a TOML list or table.
    pub(super) fn of_variable(name: &str, text: &OsStr) -> Result<Self, Error> {
        let text =
            text.to_str().ok_or_else(|| invalid(format_args!("{name} is not UTF-8")))?.trim();
        let form = Form::Text(text.into());
        let plain = Self { source: Rc::default(), offset: 0, name: name.into(), form };
        match DeValue::parse(text) {
            Ok(value) if text.starts_with(['[', '{']) => Ok(plain.part(name.into(), &value)),
            Err(cause) if text.starts_with('{') => {
                Err(plain.error(format_args!("not a TOML table: {}", cause.message())))
            }
            _ => Ok(plain),
        }
    }

    fn part(&self, name: String, value: &Spanned<DeValue<'_>>) -> Self {
        let (source, offset) = (self.source.clone(), value.span().start);
        let part = Self { source, offset, name, form: Form::List(Vec::new()) };
        let form = match value.get_ref() {
            DeValue::String(text) => Form::Text(text.to_string()),
            DeValue::Integer(number) => Form::Text(
                i128::from_str_radix(number.as_str(), number.radix())
                    .map_or_else(|_| number.to_string(), |number| number.to_string()),
            ),
            DeValue::Float(number) => Form::Text(number.to_string()),
            DeValue::Boolean(switch) => Form::Text(switch.to_string()),
            DeValue::Datetime(time) => Form::Text(time.to_string()),
            DeValue::Array(items) => {
                Form::List(items.iter().map(|item| part.part(part.name.clone(), item)).collect())
            }
            DeValue::Table(table) => part.table_of(table),
        };
        Self { form, ..part }
    }

    fn table_of(&self, table: &DeTable<'_>) -> Form {
        let dot = if self.name.is_empty() { "" } else { "." };
        let mut entries = Vec::from_iter(table.iter().map(|(key, value)| {
            let name = format!("{}{dot}{}", self.name, key.get_ref().escape_debug());
            (key.get_ref().to_string(), self.part(name, value))
        }));
        entries.sort_by_key(|(_, value)| value.offset);
        Form::Table(entries)
    }

    /// Says where the value is and never what it is.
    pub(super) fn error(&self, problem: impl Display) -> Error {
        let Source { path, text } = &*self.source;
        let line = 1 + text.bytes().take(self.offset).filter(|&byte| byte == b'\n').count();
        let place = path.as_ref().map(|path| format!("{}:{line}: ", path.display()));
        let colon = if self.name.is_empty() { "" } else { ": " };
        invalid(format_args!("{}{}{colon}{problem}", place.unwrap_or_default(), self.name))
    }

    pub(super) fn expected(&self, what: &str) -> Error {
        self.error(format_args!("expected {what}"))
    }

    /// Finds what `key`, under which this value was written, stands for.
    pub(super) fn look_up<'a, T>(
        &self,
        key: &str,
        known: impl IntoIterator<Item = (&'a str, T)>,
    ) -> Result<T, Error> {
        let likeness = |name: &str| strsim::jaro(&name.to_lowercase(), &key.to_lowercase());
        let nearest = known.into_iter().max_by(|a, b| likeness(a.0).total_cmp(&likeness(b.0)));
        match nearest.expect("some names are known") {
            (name, found) if name == key => Ok(found),
            (name, _) => Err(self.error(format_args!("no such setting; the nearest is {name}"))),
        }
    }

    pub(super) fn table(&self) -> Result<Vec<(String, Self)>, Error> {
        match &self.form {
            Form::Table(entries) => Ok(entries.clone()),
            _ => Err(self.expected("a table, as in { name = ... }")),
        }
    }

    pub(super) fn text(&self) -> Result<&str, Error> {
        match &self.form {
            Form::Text(text) if text.parse::<ClusterKey>().is_ok() => {
                Err(self
                    .error("this is a key itself; keep it in a file, and give key_file its path"))
            }
            Form::Text(text) => Ok(text.trim()),
            _ => Err(self.expected("a single value")),
        }
    }

    pub(super) fn parse<T: FromStr>(&self, what: &str) -> Result<T, Error> {
        self.text()?.parse().map_err(|_| self.expected(what))
    }

    /// The items of a list, or of a text with commas between them.
    pub(super) fn each<T: FromStr>(&self, what: &str) -> Result<Vec<T>, Error> {
        if let Form::List(items) = &self.form {
            return items.iter().map(|item| item.parse(what)).collect();
        }
        let items = self.text()?.split(',');
        items.map(|item| item.trim().parse().map_err(|_| self.expected(what))).collect()
    }

    pub(super) fn count(&self) -> Result<usize, Error> {
        self.parse("a whole number")
    }

    pub(super) fn switch(&self) -> Result<bool, Error> {
        match &*self.text()?.to_lowercase() {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(self.expected("true or false")),
        }
    }

    pub(super) fn duration(&self) -> Result<Duration, Error> {
        // A capital M would mean months.
        humantime::parse_duration(&self.text()?.to_lowercase())
            .map_err(|_| self.expected("a time with its unit, such as \"250ms\" or \"5s\""))
    }

    pub(super) fn size(&self) -> Result<usize, Error> {
        let ByteSize(bytes) = self.parse("a size, such as 4096 or \"64MiB\"")?;
        Ok(bytes.try_into().unwrap_or(usize::MAX))
    }

    /// Reads the file that the value names.
    pub(super) fn key(&self) -> Result<ClusterKey, Error> {
        let folder = self.source.path.as_ref().and_then(|path| path.parent());
        let path = folder.unwrap_or(Path::new("")).join(self.text()?);
        ClusterKey::load(path).map_err(|cause| self.error(cause))
    }
}

/// Leaves out what may be a key that was pasted in place of a name or a path.
pub(super) fn invalid(message: impl Display) -> Error {
    let characters = Vec::from_iter(message.to_string().chars());
    let runs = characters.chunk_by(|a, b| a.is_ascii_hexdigit() && b.is_ascii_hexdigit());
    let shown = runs.flat_map(|run| if run.len() < SHORTEST_SECRET { run } else { &['.'; 3] });
    Error::new(ErrorKind::Config, String::from_iter(shown))
}
