//! How large a pool is, and where its buffers lie.

use verbline_core::transport::MIN_PACKET;
use verbline_ib_sys::ibv_device_attr;

/// Larger packets would cost locked memory in every buffer, most of which carry small ones.
pub(crate) const MAX_PACKET: usize = MIN_PACKET;
/// One cache line more than a packet, or the first lines of all buffers would share a cache set.
const STRIDE: usize = MAX_PACKET + 64;

const MIN_BUFFERS: usize = 24;
/// Enough for five peers with full windows.
const MAX_BUFFERS: usize = 640;
/// A pool takes this part of the locked memory that is left, so that 8 MiB serve over a dozen
/// pools and the adapter's own queues.
const SHARE_OF_MEMLOCK: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) receive_buffers: usize,
    pub(crate) send_buffers: usize,
    /// The sends that may be outstanding, signalled or not: a flush completes them all.
    pub(crate) send_slots: usize,
}

impl Shape {
    /// The bytes that a new pool should take when `left` more may be locked.
    pub(crate) fn fair_bytes(left: Option<usize>) -> usize {
        left.map_or(usize::MAX, |left| left / SHARE_OF_MEMLOCK)
    }

    /// The largest shape within `bytes` and the device's limits, or else the smallest.
    pub(crate) fn within(bytes: usize, device: &ibv_device_attr) -> Self {
        let buffers = (bytes / STRIDE).clamp(MIN_BUFFERS, MAX_BUFFERS);
        let send_buffers = buffers / 4;
        // Adapters add one entry, then round up to a power of two.
        let completions = ((buffers * 6).next_power_of_two() - 1).min(device.max_cqe as usize);
        let receive_buffers =
            (buffers - send_buffers).min(device.max_srq_wr as usize).min(completions / 2);
        Self { receive_buffers, send_buffers, send_slots: completions - receive_buffers }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.result_offset(self.send_slots)
    }

    /// After the buffers comes a word for the result of an atomic in each send slot.
    pub(crate) fn result_offset(&self, word: usize) -> usize {
        (self.receive_buffers + self.send_buffers) * STRIDE + word * size_of::<u64>()
    }

    pub(crate) fn completions(&self) -> usize {
        self.receive_buffers + self.send_slots
    }

    #[inline]
    pub(crate) fn receive_offset(buffer: u16) -> usize {
        usize::from(buffer) * STRIDE
    }

    #[inline]
    pub(crate) fn send_offset(&self, buffer: u16) -> usize {
        (self.receive_buffers + usize::from(buffer)) * STRIDE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(max_cqe: i32, max_srq_wr: i32) -> ibv_device_attr {
        ibv_device_attr { max_cqe, max_srq_wr, ..Default::default() }
    }

    #[test]
    fn sixteen_pools_fit_in_eight_mebibytes() {
        let mut left: usize = 8 << 20;
        for _ in 0..16 {
            let bytes = Shape::within(Shape::fair_bytes(Some(left)), &device(32767, 32767)).bytes();
            assert!(bytes <= 3 << 19);
            left = left.checked_sub(bytes).expect("the limit is used up");
        }
    }

    #[test]
    fn a_small_device_limits_the_queues() {
        let shape = Shape::within(usize::MAX, &device(1000, 100));
        assert_eq!((shape.completions(), shape.receive_buffers), (1000, 100));
    }
}
