//! Finds the receive buffers that Soft-RoCE loses.
//!
//! When a QP dies in the middle of a packet, an adapter flushes the buffer that it was filling.
//! Soft-RoCE forgets it, so each such death would shrink the SRQ for good.
//!
//! Soft-RoCE takes buffers in the order of posting, and a QP fills one at a time. So a buffer is
//! lost if one posted after it has completed, and since then every live QP has completed another.

use rustc_hash::FxHashSet;

pub(super) struct Audit {
    /// The buffers that were posted when the audit began, and have not completed since.
    suspects: Vec<bool>,
    remaining: usize,
    /// Once the suspects have been overtaken: the QPs that may still be filling one.
    silent: Option<FxHashSet<u32>>,
    /// Another QP has died since the audit began.
    pub(super) repeat: bool,
}

impl Audit {
    pub(super) fn new(posted: Vec<bool>) -> Self {
        let remaining = posted.iter().filter(|&&posted| posted).count();
        Self { suspects: posted, remaining, silent: None, repeat: false }
    }

    pub(super) fn completed(&mut self, buffer: u16, qp: u32, live: impl Iterator<Item = u32>) {
        if std::mem::take(&mut self.suspects[usize::from(buffer)]) {
            self.remaining -= 1;
        } else if self.silent.is_none() {
            self.silent = Some(live.collect());
        }
        self.rule_out(qp);
    }

    /// `qp` is filling no suspect.
    pub(super) fn rule_out(&mut self, qp: u32) {
        if let Some(silent) = &mut self.silent {
            silent.remove(&qp);
        }
    }

    /// The lost buffers, once they are known.
    pub(super) fn verdict(&self) -> Option<Vec<u16>> {
        let known = self.remaining == 0 || self.silent.as_ref().is_some_and(FxHashSet::is_empty);
        let suspects = (0..).zip(&self.suspects).filter(|(_, suspect)| **suspect);
        known.then(|| suspects.map(|(buffer, _)| buffer).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_lost_only_when_no_live_qp_can_hold_it() {
        let live = || [10, 11].into_iter();
        let mut audit = Audit::new(vec![true, true, true, false]);
        audit.completed(2, 10, live());
        assert_eq!(audit.verdict(), None, "the others may still be in the queue");
        audit.completed(3, 10, live());
        assert_eq!(audit.verdict(), None, "QP 11 may be filling one");
        audit.completed(1, 11, live());
        assert_eq!(audit.verdict(), Some(vec![0]));
    }
}
