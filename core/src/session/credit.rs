//! How many packets a peer may have in flight towards a shared receive queue.

use std::sync::Arc;

use crate::transport::ReceiveBudget;

/// What every peer may send unasked. Overcommitted, since most peers are idle. With half of it as
/// the threshold, a ping-pong never needs a separate acknowledgement.
pub(super) const BASE_WINDOW: u32 = 4;
/// Half a megabyte in flight: 20 us of a 200 Gbit/s link.
pub(super) const LARGEST_WINDOW: u32 = 64;

/// The window that this end grants. It doubles while the peer presses against it, and returns to
/// the base after a tick in which it did not.
pub(super) struct Credit {
    budget: Arc<ReceiveBudget>,
    borrowed: u32,
    unacknowledged: u32,
    pressed: bool,
}

impl Credit {
    pub(super) fn new(budget: Arc<ReceiveBudget>) -> Self {
        Self { budget, borrowed: 0, unacknowledged: 0, pressed: false }
    }

    /// Counts a data packet, and returns whether the peer needs to hear from us soon.
    #[inline]
    pub(super) fn handle_data(&mut self) -> bool {
        self.unacknowledged += 1;
        let window = BASE_WINDOW + self.borrowed;
        let pressing = self.unacknowledged * 2 >= window;
        if pressing {
            self.pressed = true;
            self.borrow((window * 2).min(LARGEST_WINDOW) - BASE_WINDOW);
        }
        pressing
    }

    /// The window to put in a header, which acknowledges everything received.
    #[inline]
    pub(super) fn advertise(&mut self) -> u8 {
        self.unacknowledged = 0;
        (BASE_WINDOW + self.borrowed) as u8
    }

    /// Returns whether the window shrank, which the peer must be told.
    pub(super) fn handle_tick(&mut self) -> bool {
        let unused = self.borrowed > 0 && !self.pressed;
        self.pressed = false;
        if unused {
            self.borrow(0);
        }
        unused
    }

    fn borrow(&mut self, wanted: u32) {
        self.borrowed = self.budget.trade(self.borrowed, wanted);
    }
}

impl Drop for Credit {
    fn drop(&mut self) {
        self.borrow(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_peers_share_the_budget_and_idle_ones_give_it_back() {
        let budget = Arc::new(ReceiveBudget::new(128));
        let mut peers: Vec<_> = (0..8).map(|_| Credit::new(budget.clone())).collect();
        for _ in 0..10 {
            for peer in &mut peers {
                while !peer.handle_data() {}
                peer.advertise();
                assert!(budget.lent() <= 96);
            }
        }
        assert!(peers.iter().all(|peer| peer.borrowed == 96 / 9));

        peers.truncate(4);
        for shrinks in [false, true] {
            assert!(peers.iter_mut().all(|peer| peer.handle_tick() == shrinks));
        }
        assert_eq!(budget.lent(), 0);
    }
}
