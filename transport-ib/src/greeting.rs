//! The private data of a connection request and of its answer.
//!
//! It has a fixed length, because the connection manager pads it with zeros.

use verbline_core::transport::{Fault, FaultKind};

const MAGIC: [u8; 4] = *b"vbln";
/// Changes when two ends could no longer share a link, as with another packet size.
const VERSION: u8 = 1;

/// What one end tells the other while they connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Greeting {
    Request {
        hint: u32,
    },
    /// On RoCE each end knows only its own MTU, so the listener names the smaller of the two.
    Accept {
        mtu: u32,
    },
    Busy,
    NoResources,
    /// Sent in answer to another version, and what any greeting of another version reads as.
    OtherVersion,
}

impl Greeting {
    pub(crate) fn encode(self) -> [u8; 10] {
        let (kind, value) = match self {
            Self::Request { hint } => (1, hint),
            Self::Accept { mtu } => (2, mtu),
            Self::Busy => (3, 0),
            Self::NoResources => (4, 0),
            Self::OtherVersion => (5, 0),
        };
        let ([m0, m1, m2, m3], [v0, v1, v2, v3]) = (MAGIC, value.to_le_bytes());
        [m0, m1, m2, m3, VERSION, kind, v0, v1, v2, v3]
    }

    /// `None` if the bytes are not verbline's.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let &[version, kind, value @ ..] = bytes.strip_prefix(&MAGIC)?.first_chunk::<6>()?;
        let value = u32::from_le_bytes(value);
        match (version, kind) {
            (VERSION, 1) => Some(Self::Request { hint: value }),
            (VERSION, 2) => Some(Self::Accept { mtu: value }),
            (VERSION, 3) => Some(Self::Busy),
            (VERSION, 4) => Some(Self::NoResources),
            (VERSION, 0 | 6..) => None,
            _ => Some(Self::OtherVersion),
        }
    }
}

/// Explains a rejected request from its reason code and the peer's greeting.
pub(crate) fn rejection(reason: i32, greeting: Option<Greeting>) -> Fault {
    // Reason codes of the InfiniBand connection manager.
    const INVALID_SERVICE_ID: i32 = 8;
    const CONSUMER_DEFINED: i32 = 28;
    let (kind, message) = match (reason, greeting) {
        (INVALID_SERVICE_ID, _) => (FaultKind::NoListener, "nothing listens on that RDMA port"),
        (_, Some(Greeting::Busy)) => (FaultKind::Busy, "the peer has too many half-open links"),
        (_, Some(Greeting::NoResources)) => (
            FaultKind::Resources,
            "the peer could not make its end of the link: see its log, and check its `ulimit -l`",
        ),
        (_, Some(Greeting::OtherVersion)) => (
            FaultKind::Denied,
            "the peer speaks another version of verbline's RDMA transport: upgrade the older end",
        ),
        (CONSUMER_DEFINED, _) => (
            FaultKind::Busy,
            "the peer refused without a reason: its backlog is full, it listens on another \
             address, or it is not verbline",
        ),
        _ => {
            let message = format!("the peer's connection manager refused with reason {reason}");
            return Fault::new(FaultKind::Lost, message);
        }
    };
    Fault::new(kind, message)
}

#[cfg(test)]
mod tests {
    use super::{Greeting::*, *};

    #[test]
    fn greetings_survive_padding() {
        let request = Request { hint: 0x0102_0304 };
        for greeting in [request, Accept { mtu: 3 }, Busy, NoResources, OtherVersion] {
            let padded = [&greeting.encode()[..], &[0; 46]].concat();
            assert_eq!(Greeting::decode(&padded), Some(greeting));
        }
    }

    #[test]
    fn short_foreign_and_newer_greetings_are_told_apart() {
        let mut bytes = Request { hint: 1 }.encode();
        assert_eq!(Greeting::decode(&bytes[..9]), None);
        assert_eq!(Greeting::decode(&[0; 56]), None);
        bytes[MAGIC.len()] += 1;
        assert_eq!(Greeting::decode(&bytes), Some(OtherVersion));
    }
}
