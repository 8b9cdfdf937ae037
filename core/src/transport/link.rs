//! What a transport says of each link.

use std::{fmt, sync::Arc};

use super::{Reach, ReceiveBudget};

/// A link's description and limits.
#[derive(Clone, Debug)]
pub struct LinkInfo {
    /// The other end, for errors and logs: an address or a process.
    pub peer: String,
    /// The local resources that carry the link, such as `rdma mlx5_0:1 from 10.0.0.1`.
    pub path: String,
    /// The largest packet: the same at both ends, from [`MIN_PACKET`](super::MIN_PACKET) to 64 KiB.
    pub max_packet: usize,
    /// Under load, small messages are gathered until a packet is about this long.
    pub burst: usize,
    /// Set if the link receives into buffers that it shares with others, and can fail while both
    /// ends live. Core then limits the peer with credits and keeps packets for replay.
    pub budget: Option<Arc<ReceiveBudget>>,
    /// The path counts as working only once a packet this long has crossed it each way.
    pub probe: usize,
    /// Who could read the packets.
    pub exposure: Exposure,
    /// The InfiniBand service level that the path was given.
    pub service_level: Option<u8>,
    /// How the peer can reach this end's memory, and this end the peer's.
    pub reach: Reach,
}

impl LinkInfo {
    /// A link that stays on this host and only carries packets.
    pub fn new(peer: String, path: String, max_packet: usize, burst: usize) -> Self {
        Self {
            peer,
            path,
            max_packet,
            burst,
            budget: None,
            probe: 0,
            exposure: Exposure::None,
            service_level: None,
            reach: Reach::Messages,
        }
    }
}

/// Who could read a link's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposure {
    /// Nobody: they are in the memory of the two processes.
    None,
    /// This host's network stack, until [`Lane::encrypt`](super::Lane::encrypt).
    Loopback,
    /// A network, until [`Lane::encrypt`](super::Lane::encrypt).
    Network,
    /// A fabric, on which they cannot be encrypted.
    Fabric,
}

/// The secrets of one link, one for each direction. They are random and serve no other link.
#[expect(missing_docs)]
pub struct LinkKeys {
    pub send: [u8; 32],
    pub receive: [u8; 32],
}

impl fmt::Debug for LinkKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LinkKeys(..)")
    }
}
