//! Every setting: its name in a file and in the environment, and the builder method behind it.

use verbline_core::{Class, Error, Idle};

use super::value::Value;
use crate::Builder;

type Apply = fn(Builder, &Value) -> Result<Builder, Error>;

pub(super) struct Setting {
    /// The key in a file. In capitals after `VERBLINE_`, it is the variable.
    pub(super) name: &'static str,
    /// What the builder records it under. Settings that exclude each other have the same.
    pub(super) slot: &'static str,
    pub(super) apply: Apply,
}

const fn setting(name: &'static str, apply: Apply) -> Setting {
    Setting { name, slot: name, apply }
}

impl Setting {
    const fn instead_of(self, slot: &'static str) -> Self {
        Self { slot, ..self }
    }
}

pub(super) static SETTINGS: &[Setting] = &[
    setting("listen", |it, value| {
        Ok(value.each::<String>("an address")?.into_iter().fold(it, Builder::listen))
    }),
    setting("advertise", |it, value| {
        Ok(value.each("an IP address with a port")?.into_iter().fold(it, Builder::advertise))
    }),
    setting("source", |it, value| {
        Ok(value.each("an IP address")?.into_iter().fold(it, Builder::source))
    }),
    setting("tcp_fallback", |it, value| Ok(it.tcp_fallback(value.switch()?))),
    setting("key_file", |it, value| Ok(it.key(value.key()?))).instead_of("keys"),
    setting("keys", |it, value| {
        value.table()?.iter().try_fold(it, |it, (name, file)| Ok(it.named_key(name, file.key()?)))
    }),
    setting("dial_key", |it, value| Ok(it.dial_key(value.text()?))),
    setting("require_encryption", |it, value| Ok(it.require_encryption(value.switch()?))),
    setting("trusted_network", |it, value| Ok(it.trusted_network(value.switch()?))),
    setting("classes", |it, value| {
        value.table()?.iter().try_fold(it, |it, (name, parts)| Ok(it.class(class(name, parts)?)))
    }),
    setting("engines", |it, value| Ok(it.engines(value.count()?))),
    setting("cores", |it, value| Ok(it.cores(value.each("a core's number")?)))
        .instead_of("engines"),
    setting("idle", |it, value| Ok(it.idle(idle(value)?))),
    setting("call_timeout", |it, value| Ok(it.call_timeout(value.duration()?))),
    setting("connect_timeout", |it, value| Ok(it.connect_timeout(value.duration()?))),
    setting("peer_timeout", |it, value| Ok(it.peer_timeout(value.duration()?))),
    setting("max_message_size", |it, value| Ok(it.max_message_size(value.size()?))),
    setting("max_concurrent_calls", |it, value| Ok(it.max_concurrent_calls(value.count()?))),
    setting("max_running_calls", |it, value| Ok(it.max_running_calls(value.count()?))),
    setting("max_half_open", |it, value| Ok(it.max_half_open(value.count()?))),
];

fn class(name: &str, parts: &Value) -> Result<Class, Error> {
    type Part = fn(Class, &Value) -> Result<Class, Error>;
    const PARTS: [(&str, Part); 2] = [
        ("priority", |it, value| Ok(it.priority(value.parse("a number from -128 to 127")?))),
        ("tos", |it, value| Ok(it.tos(value.parse("a number from 0 to 255")?))),
    ];
    let parts = parts.table()?;
    parts
        .iter()
        .try_fold(Class::new(name), |it, (key, value)| value.look_up(key, PARTS)?(it, value))
}

fn idle(value: &Value) -> Result<Idle, Error> {
    if value.text()?.eq_ignore_ascii_case("busy_poll") {
        return Ok(Idle::BusyPoll);
    }
    let spin = value.duration().map(Idle::SpinThenSleep);
    spin.map_err(|_| value.expected("\"busy_poll\", or how long to spin, such as \"250us\""))
}
