//! What users can ask about a connection's link.

use std::{sync::Arc, time::Duration};

use super::{PeerKey, State};

/// Of a peer's latest link. The default is that of a peer that has had none.
pub(crate) struct LinkFacts {
    pub(crate) scheme: &'static str,
    pub(crate) address: Box<str>,
    pub(crate) path: Box<str>,
    /// Why a faster transport does not carry it.
    pub(crate) reason: Box<str>,
    pub(crate) class: Arc<str>,
    pub(crate) service_level: Option<u8>,
    pub(crate) encrypted: bool,
    pub(crate) key_name: Option<Arc<str>>,
    /// The peer's, for its calls that state none.
    pub(crate) call_timeout: Duration,
}

impl Default for LinkFacts {
    fn default() -> Self {
        Self {
            scheme: "none",
            address: Box::default(),
            path: Box::default(),
            reason: Box::default(),
            class: Arc::default(),
            service_level: None,
            encrypted: false,
            key_name: None,
            call_timeout: Duration::ZERO,
        }
    }
}

impl State {
    pub(crate) fn link_facts(&mut self, key: PeerKey) -> Arc<LinkFacts> {
        let live = self.hub.peer(key).and_then(|peer| peer.facts.clone());
        live.or_else(|| self.hub.departed.get(&key).cloned().flatten()).unwrap_or_default()
    }

    /// Forgets a client whose requests have all been dealt with.
    pub(crate) fn forget_departed(&mut self, key: PeerKey) {
        self.hub.departed.remove(&key);
    }
}
