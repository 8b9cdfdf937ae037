//! The settings of a fabric.

use std::{ops::RangeInclusive, time::Duration};

/// How the adapters of a fabric behave.
#[derive(Clone, Debug)]
pub struct Config {
    /// The largest inline size that a QP may ask for.
    pub max_inline: u32,
    /// The largest CQ.
    pub max_cqe: u32,
    /// The deepest send queue, receive queue or SRQ.
    pub max_queue_depth: u32,
    /// The longest message, read or write.
    pub max_message: u32,
    /// Whether there are type 2 memory windows.
    pub windows: bool,
    /// Whether there are atomics.
    pub atomics: bool,
    /// Gives the result of an atomic with its bytes reversed, as one mode of mlx5 does.
    pub reversed_atomic_results: bool,
    /// Whether a failed QP on an SRQ raises `LAST_WQE_REACHED`. Soft-RoCE in Linux 6.1 never does.
    pub last_wqe_reached: bool,
    /// Gives a new QP the number that was freed last, which exposes stale maps of QP numbers.
    pub reuse_qp_numbers: bool,
    /// The chance that arming a CQ fires at once, with nothing to poll.
    pub spurious_wakeups: f64,
    /// Makes it a breach for a message to find no receive posted.
    pub forbid_rnr: bool,
    /// Checks that posted buffers stay untouched. It copies each payload, so benchmarks may not.
    pub watch_buffers: bool,
    /// The service level that the subnet manager gives a path with this type of service.
    pub service_level_of: fn(u8) -> u8,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_inline: 512,
            max_cqe: (1 << 22) - 1,
            max_queue_depth: 32768,
            max_message: 1 << 30,
            windows: true,
            atomics: true,
            reversed_atomic_results: false,
            last_wqe_reached: true,
            reuse_qp_numbers: false,
            spurious_wakeups: 0.0,
            forbid_rnr: false,
            watch_buffers: true,
            service_level_of: |tos| tos >> 5,
        }
    }
}

/// How the fabric treats each packet. The default is a healthy subnet.
#[derive(Clone, Debug)]
pub struct Network {
    /// The time of a data packet on the wire. A QP's packets keep their order.
    pub delay: RangeInclusive<Duration>,
    /// How long each KiB of payload holds up the later packets of its QP.
    pub time_per_kib: Duration,
    /// The chance that a data packet or an acknowledgement is lost.
    pub loss: f64,
    /// A data packet with a longer payload is lost, as behind a switch with too small an MTU.
    pub longest_payload: usize,
    /// The time of an rdma_cm message or query. These overtake, and are overtaken by, all else.
    pub management_delay: RangeInclusive<Duration>,
    /// The chance that an rdma_cm message is lost. It is repeated after 4.3 s.
    pub management_loss: f64,
    /// The time that an adapter takes to act on a doorbell, or to flush a failed QP.
    pub adapter_delay: RangeInclusive<Duration>,
}

impl Network {
    /// No delay and no loss: how an immediate fabric starts.
    pub const INSTANT: Self = Self {
        delay: Duration::ZERO..=Duration::ZERO,
        time_per_kib: Duration::ZERO,
        loss: 0.0,
        longest_payload: usize::MAX,
        management_delay: Duration::ZERO..=Duration::ZERO,
        management_loss: 0.0,
        adapter_delay: Duration::ZERO..=Duration::ZERO,
    };
}

impl Default for Network {
    fn default() -> Self {
        Self {
            delay: Duration::from_micros(1)..=Duration::from_micros(3),
            management_delay: Duration::from_micros(20)..=Duration::from_micros(200),
            adapter_delay: Duration::from_nanos(200)..=Duration::from_micros(2),
            ..Self::INSTANT
        }
    }
}
