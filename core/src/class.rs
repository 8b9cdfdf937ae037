//! Traffic classes, which keep one kind of traffic from waiting behind another.

use std::sync::Arc;

use crate::method::{FNV_START, fnv1a};

/// A kind of traffic with links, queues and a polling priority of its own.
///
/// Both ends declare it under the same name. Connections that name no class are in `default`, which
/// has priority 0 unless it is declared too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Class {
    pub(crate) name: Arc<str>,
    pub(crate) priority: i8,
    pub(crate) tos: Option<u8>,
}

impl Class {
    /// The name of the class that every node has.
    pub const DEFAULT: &str = "default";

    /// A class with priority 0 and the system's type of service.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), priority: 0, tos: None }
    }

    /// What both ends call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A higher priority is polled first, and lower ones then move one fragment at a time.
    #[must_use]
    pub fn priority(self, priority: i8) -> Self {
        Self { priority, ..self }
    }

    /// The IP type-of-service byte on TCP and RoCE. On InfiniBand it is the QoS class of the path
    /// query, from which the subnet manager picks the service level.
    #[must_use]
    pub fn tos(self, tos: u8) -> Self {
        Self { tos: Some(tos), ..self }
    }

    /// Stands for the name while a link is being made, before the handshake can spell it out.
    pub(crate) fn tag(&self) -> u16 {
        match &*self.name {
            Self::DEFAULT => 0,
            name => ((fnv1a(FNV_START, name.as_bytes()) >> 24) as u16).max(1),
        }
    }
}

/// Numbers the lanes of a node, each of which is one class of one transport on one engine.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) transports: usize,
    pub(crate) classes: usize,
}

impl Layout {
    /// A lane's number within its engine. The most urgent class comes first.
    pub(crate) fn in_engine(self, class: usize, transport: usize) -> usize {
        class * self.transports + transport
    }

    /// The class and the transport of that number.
    pub(crate) fn split_in_engine(self, lane: usize) -> (usize, usize) {
        (lane / self.transports, lane % self.transports)
    }

    /// A lane's number within its transport.
    pub(crate) fn in_transport(self, engine: usize, class: usize) -> usize {
        engine * self.classes + class
    }

    /// The engine and the class of that number.
    pub(crate) fn split_in_transport(self, lane: usize) -> (usize, usize) {
        (lane / self.classes, lane % self.classes)
    }
}
