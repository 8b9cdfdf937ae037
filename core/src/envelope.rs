//! What a request can carry besides its arguments: a timeout, a trace context and metadata.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Overflow, Writer, method::ENVELOPE_ID};

/// Text that goes with a call, as the headers of an HTTP request do. Clones are cheap.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metadata(Option<Arc<Vec<(String, String)>>>);

impl Metadata {
    /// The most bytes of keys and values, counting 4 more for each entry.
    pub const LIMIT: usize = 4096;

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|(known, _)| *known == key).map(|(_, value)| value)
    }

    /// Sets `key`, replacing any value that it had.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<String>) {
        let (key, entries) = (key.into(), Arc::make_mut(self.0.get_or_insert_default()));
        entries.retain(|(known, _)| *known != key);
        entries.push((key, value.into()));
    }

    /// The keys and values.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().flat_map(|entries| entries.iter()).map(|(key, value)| (&**key, &**value))
    }

    fn size(&self) -> usize {
        self.iter().map(|(key, value)| key.len() + value.len() + 4).sum()
    }
}

/// Shows only the keys, since values are often secrets.
impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter().map(|(key, _)| key)).finish()
    }
}

/// A place in a distributed trace. As text it is a W3C `traceparent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceContext {
    /// The trace.
    pub trace_id: u128,
    /// The caller's span.
    pub span_id: u64,
    /// Whether the trace is being recorded.
    pub sampled: bool,
}

impl fmt::Display for TraceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace_id, self.span_id, u8::from(self.sampled))
    }
}

impl FromStr for TraceContext {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        fn field<const N: usize>(digits: Option<&str>) -> Option<[u8; N]> {
            let mut bytes = [0; N];
            hex::decode_to_slice(digits?, &mut bytes).ok().map(|()| bytes)
        }
        let mut fields = text.trim().split('-');
        let mut parse = || {
            let [version] = field(fields.next())?;
            let trace_id = u128::from_be_bytes(field(fields.next())?);
            let span_id = u64::from_be_bytes(field(fields.next())?);
            let [flags] = field(fields.next())?;
            // Later versions may add fields.
            let fits = version != 0xff && (version != 0 || fields.next().is_none());
            let context = Self { trace_id, span_id, sampled: flags & 1 == 1 };
            (fits && trace_id != 0 && span_id != 0).then_some(context)
        };
        parse().ok_or_else(|| {
            let form = "a traceparent is 00-<32 hex digits>-<16 hex digits>-<2 hex digits>";
            Error::new(ErrorKind::Config, form)
        })
    }
}

/// A request without one has the caller's `call_timeout`, which the handshake stated.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Envelope {
    /// What was left when the request was made. `None` is no deadline.
    pub(crate) timeout: Option<Duration>,
    pub(crate) trace: Option<TraceContext>,
    pub(crate) metadata: Metadata,
}

impl Envelope {
    const LONGEST: usize = Metadata::LIMIT + 64;

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.metadata.size() <= Metadata::LIMIT {
            return Ok(());
        }
        let message = format!("the metadata is over the limit of {} bytes", Metadata::LIMIT);
        Err(Error::new(ErrorKind::TooLarge, message))
    }

    pub(crate) fn write(&self, request: &mut Writer<'_>) -> Result<(), Overflow> {
        request.write(&ENVELOPE_ID.to_le_bytes())?;
        postcard::to_io(self, request).map(drop).map_err(|_| Overflow)
    }

    /// Splits an envelope from what follows it.
    pub(crate) fn split(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let front = &bytes[..bytes.len().min(Self::LONGEST)];
        let (envelope, spare) = postcard::take_from_bytes(front).ok()?;
        Some((envelope, &bytes[front.len() - spare.len()..]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traceparent_reads_back_and_a_damaged_one_is_refused() {
        let text = "00-000000000000000000000000000000ab-00000000000000cd-01";
        let context = TraceContext { trace_id: 0xab, span_id: 0xcd, sampled: true };
        assert_eq!(context.to_string(), text);
        assert_eq!(text.to_uppercase().parse::<TraceContext>().unwrap(), context);
        for damaged in ["", &text[1..], &text.replace("ab", "00"), &format!("{text}-00")] {
            assert!(damaged.parse::<TraceContext>().is_err(), "{damaged}");
        }
    }
}
