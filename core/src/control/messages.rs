//! What the two ends say to each other once their hellos are done.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::session::Terms;

/// The most addresses that a server names, and that a client tries.
pub(super) const MOST_ADVERTISED: usize = 16;

/// The client's request.
#[derive(Serialize, Deserialize)]
pub(super) struct Join {
    pub(super) seat: Seat,
    pub(super) class: String,
    pub(super) wish: Wish,
    /// The node that the client was sent to, since another may answer at its address.
    pub(super) node: Option<u128>,
    /// The key of what the client sends, should the link be encrypted.
    pub(super) secret: Option<[u8; 32]>,
    pub(super) wants_encryption: bool,
}

/// The session that a client asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub(crate) terms: Terms,
    pub(crate) epoch: u32,
    pub(crate) resume: Option<Resume>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resume {
    pub(crate) session: u128,
    pub(crate) received: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Wish {
    ThisLink,
    /// The server's addresses on a fabric if it has any, and otherwise this link.
    FabricIfAny,
    FabricOnly,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    /// With the key of what the server sends, if the link is encrypted.
    Welcome(Welcome, Option<[u8; 32]>),
    Elsewhere {
        node: u128,
        addresses: Vec<(String, SocketAddr)>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub(crate) terms: Terms,
    pub(crate) session: u128,
    pub(crate) received: u32,
    /// What to dial with to reach the session's engine again.
    pub(crate) hint: u32,
}
