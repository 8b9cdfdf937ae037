//! rdma_cm: ids, their addresses, and the InfiniBand connection protocol between them.

mod address;
mod connection;
mod event;
mod id;
mod protocol;

pub(crate) use address::{read_address, storage_of};
pub(crate) use event::{Channel, HeldEvent};
pub(crate) use id::Id;
pub(crate) use protocol::Message;
