//! The service that the suites call.

use std::{
    collections::BTreeMap,
    sync::{Mutex, OnceLock},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{
    io::Interest,
    net::UnixStream,
    sync::{Semaphore, watch},
};
use verbline::{Connection, Context, ErrorKind};

use super::{flow::Tap, pattern};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DivisionByZero {
    pub dividend: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Chain(pub Option<Box<Chain>>);

#[verbline::service]
pub trait Probe {
    async fn echo(&self, bytes: Vec<u8>) -> Vec<u8>;
    async fn generate(&self, len: usize) -> Vec<u8>;
    async fn divide(&self, dividend: i64, divisor: i64) -> Result<i64, DivisionByZero>;
    /// Returns how often it has been given this number, this time included.
    async fn record(&self, number: u64, padding: Vec<u8>) -> u32;
    /// Returns its argument once the gate lets it through.
    async fn wait_at_gate(&self, ticket: u64, padding: Vec<u8>) -> u64;
    /// Returns once this many handlers have reached the gate.
    async fn arrivals(&self, count: usize);
    /// Calls the next node, which calls its next, and returns the number of hops.
    async fn relay(&self, hops: u32) -> u32;
    async fn use_tokio(&self) -> u8;
    async fn block_thread(&self, duration: Duration);
    async fn panic(&self, after_await: bool);
    async fn thread_name(&self) -> String;
    async fn follow(&self, chain: Chain);
}

#[derive(Clone, Copy, Default)]
pub struct Gate {
    pub arrived: usize,
    pub waiting: usize,
    pub most_waiting: usize,
}

pub struct Prober {
    pub permits: Semaphore,
    pub gate: watch::Sender<Gate>,
    pub next: OnceLock<ProbeClient>,
    pub recorded: Mutex<BTreeMap<u64, u32>>,
    pub generated: watch::Sender<usize>,
    pub tap: Tap,
    pub upload_ends: watch::Sender<Vec<Result<(), ErrorKind>>>,
    pub notes: watch::Sender<Vec<u64>>,
    pub contexts: watch::Sender<Vec<Context>>,
}

impl Default for Prober {
    fn default() -> Self {
        let (gate, next, recorded, generated, tap, upload_ends, notes, contexts) =
            Default::default();
        let permits = Semaphore::new(0);
        Self { permits, gate, next, recorded, generated, tap, upload_ends, notes, contexts }
    }
}

impl Prober {
    pub async fn until_waiting(&self, count: usize) {
        self.gate.subscribe().wait_for(|gate| gate.waiting == count).await.unwrap();
    }

    pub async fn until_notes(&self, count: usize) -> Vec<u64> {
        self.notes.subscribe().wait_for(|notes| notes.len() >= count).await.unwrap().clone()
    }

    /// The first context that a handler leaves.
    pub async fn until_context(&self) -> Context {
        self.contexts.subscribe().wait_for(|left| !left.is_empty()).await.unwrap()[0].clone()
    }

    pub fn next(&self) -> Connection {
        self.next.get().unwrap().as_ref().clone()
    }
}

/// Leaves the gate when the handler ends, however it does.
struct Waiting<'a>(&'a watch::Sender<Gate>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|gate| gate.waiting -= 1);
    }
}

impl Probe for Prober {
    async fn echo(&self, bytes: Vec<u8>) -> Vec<u8> {
        bytes
    }

    async fn generate(&self, len: usize) -> Vec<u8> {
        self.generated.send_modify(|count| *count += 1);
        pattern(len, len as u64)
    }

    async fn divide(&self, dividend: i64, divisor: i64) -> Result<i64, DivisionByZero> {
        dividend.checked_div(divisor).ok_or(DivisionByZero { dividend })
    }

    async fn record(&self, number: u64, padding: Vec<u8>) -> u32 {
        assert!(padding == pattern(padding.len(), number), "call {number} is corrupt");
        *self.recorded.lock().unwrap().entry(number).and_modify(|seen| *seen += 1).or_insert(1)
    }

    async fn wait_at_gate(&self, ticket: u64, _: Vec<u8>) -> u64 {
        self.gate.send_modify(|gate| {
            (gate.arrived, gate.waiting) = (gate.arrived + 1, gate.waiting + 1);
            gate.most_waiting = gate.most_waiting.max(gate.waiting);
        });
        let _waiting = Waiting(&self.gate);
        self.permits.acquire().await.unwrap().forget();
        ticket
    }

    async fn arrivals(&self, count: usize) {
        self.gate.subscribe().wait_for(|gate| gate.arrived >= count).await.unwrap();
    }

    async fn relay(&self, hops: u32) -> u32 {
        match hops {
            0 => 0,
            _ => 1 + self.next.get().unwrap().relay(hops - 1).await.unwrap(),
        }
    }

    async fn use_tokio(&self) -> u8 {
        let (near, far) = UnixStream::pair().unwrap();
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(1)).await;
            far.writable().await.unwrap();
            far.try_write(&[42]).unwrap();
        });
        let mut byte = [0];
        near.async_io(Interest::READABLE, || near.try_read(&mut byte)).await.unwrap();
        byte[0]
    }

    async fn block_thread(&self, duration: Duration) {
        thread::sleep(duration);
    }

    async fn panic(&self, after_await: bool) {
        if after_await {
            tokio::task::yield_now().await;
        }
        // Skips the panic hook, which would print over the test report.
        std::panic::resume_unwind(Box::new("asked to panic"));
    }

    async fn thread_name(&self) -> String {
        format!("{:?}", thread::current().id())
    }

    async fn follow(&self, _: Chain) {}
}
