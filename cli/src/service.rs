//! The service that benchmarks call.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::payload::{Bulk, Fixed, LARGEST, Small};

/// What the server is to do with a [`Bulk`] request.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Order {
    /// Comes back with the reply, which ties the two together.
    pub stamp: [u8; 8],
    pub request_size: usize,
    pub reply_size: usize,
    pub check_every_byte: bool,
}

#[verbline::service]
pub trait Benchmark {
    /// Returns its argument.
    async fn echo_fixed(&self, payload: Fixed) -> Fixed;

    /// Returns its argument.
    async fn echo(&self, payload: Small) -> Small;

    /// Checks a request of any size, and returns the stamp with a reply of any size.
    async fn exchange(&self, order: Order, request: Bulk) -> Result<([u8; 8], Bulk), String>;

    /// The processor time that the server has used.
    async fn cpu_time(&self) -> Duration;
}

pub struct Responder;

impl Benchmark for Responder {
    #[inline]
    async fn echo_fixed(&self, payload: Fixed) -> Fixed {
        payload
    }

    #[inline]
    async fn echo(&self, payload: Small) -> Small {
        payload
    }

    async fn exchange(&self, order: Order, request: Bulk) -> Result<([u8; 8], Bulk), String> {
        if order.reply_size > LARGEST {
            return Err(format!("a reply has at most {LARGEST} bytes"));
        }
        if !request.matches(order.request_size, order.check_every_byte) {
            return Err("the server received other bytes than were sent".into());
        }
        Ok((order.stamp, Bulk::pattern(order.reply_size)))
    }

    async fn cpu_time(&self) -> Duration {
        process_cpu_time()
    }
}

/// The processor time of all the threads of this process, in the kernel too.
pub fn process_cpu_time() -> Duration {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
