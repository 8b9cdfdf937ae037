//! The service that benchmarks call.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use verbline::{Bytes, Class};

use crate::{
    orders::Batch,
    payload::{Fixed, LARGEST, Small, Stretch},
};

/// The traffic class of the small calls in `bench classes`.
pub const URGENT: &str = "urgent";

pub fn urgent_class() -> Class {
    Class::new(URGENT).priority(1)
}

/// What an exchange carries each way.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Terms {
    pub request: Stretch,
    pub reply: Stretch,
    pub check_every_byte: bool,
}

impl Terms {
    fn reply_to(self, request: &[u8]) -> Result<&'static [u8], String> {
        if self.reply.len > LARGEST {
            return Err(format!("a reply has at most {LARGEST} bytes"));
        }
        if !self.request.matches(request, self.check_every_byte) {
            return Err("the server received other bytes than were sent".into());
        }
        Ok(self.reply.bytes())
    }
}

#[verbline::service]
pub trait Benchmark {
    /// Returns its argument.
    async fn echo_fixed(&self, payload: Fixed) -> Fixed;

    /// Returns its argument.
    async fn echo(&self, payload: Small) -> Small;

    /// Returns its argument.
    async fn echo_orders(&self, batch: Batch) -> Batch;

    /// Checks a request of any size, and returns a reply of any size.
    async fn exchange(&self, terms: Terms, request: Bytes) -> Result<Bytes, String>;

    /// The same with vectors, which each end has to fill.
    async fn exchange_vec(&self, terms: Terms, request: Vec<u8>) -> Result<Vec<u8>, String>;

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

    async fn echo_orders(&self, batch: Batch) -> Batch {
        batch
    }

    async fn exchange(&self, terms: Terms, request: Bytes) -> Result<Bytes, String> {
        terms.reply_to(&request).map(Bytes::from_static)
    }

    async fn exchange_vec(&self, terms: Terms, request: Vec<u8>) -> Result<Vec<u8>, String> {
        terms.reply_to(&request).map(Vec::from)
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
