//! Methods that report the context of their calls, and notifications.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use verbline::{Context, Streaming, TraceContext};

use super::probe::{Probe, ProbeClient, Prober};

/// What a handler learnt of its call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seen {
    pub time_left: Option<Duration>,
    pub trace: Option<TraceContext>,
    pub metadata: Vec<(String, String)>,
    pub key_name: Option<String>,
    pub transport: String,
    pub class: String,
    pub encrypted: bool,
}

/// Where a handler makes a call of its own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Place {
    Handler,
    ScopedTask,
    BareTask,
}

#[verbline::service]
pub trait Witness {
    async fn look(&self) -> Seen;
    /// Looks only once it has passed the gate.
    async fn look_after_gate(&self) -> Seen;
    async fn look_in_stream(&self) -> Streaming<Seen>;
    /// Looks, and has the next node look within `timeout`.
    async fn look_twice(&self, place: Place, timeout: Duration) -> [Seen; 2];
    /// Leaves its context with the prober.
    async fn leave_context(&self);
    /// Waits at the gate of the node that is this many hops on, which is at least one.
    async fn wait_further_on(&self, hops: u32);
    #[notification]
    async fn note(&self, number: u64, padding: Vec<u8>);
    /// Passes the gate, and then leaves its context with the prober and takes the note.
    #[notification]
    async fn note_after_gate(&self, number: u64);
}

impl From<Context> for Seen {
    fn from(context: Context) -> Self {
        let metadata = context.metadata().iter();
        Self {
            time_left: context.deadline().map(|at| at.saturating_duration_since(Instant::now())),
            trace: context.trace(),
            metadata: metadata.map(|(key, value)| (key.into(), value.into())).collect(),
            key_name: context.key_name().map(String::from),
            transport: context.transport().into(),
            class: context.class().into(),
            encrypted: context.is_encrypted(),
        }
    }
}

impl Witness for Prober {
    async fn look(&self) -> Seen {
        Context::current().unwrap().into()
    }

    async fn look_after_gate(&self) -> Seen {
        self.wait_at_gate(0, Vec::new()).await;
        self.look().await
    }

    async fn look_in_stream(&self) -> Streaming<Seen> {
        Streaming::iter([self.look().await])
    }

    async fn look_twice(&self, place: Place, timeout: Duration) -> [Seen; 2] {
        let (here, next) = (self.look().await, WitnessClient::new(self.next()));
        let call = async move { next.look().timeout(timeout).await.unwrap() };
        let there = match place {
            Place::Handler => Ok(call.await),
            Place::ScopedTask => tokio::spawn(Context::current().unwrap().scope(call)).await,
            Place::BareTask => tokio::spawn(call).await,
        };
        [here, there.unwrap()]
    }

    async fn leave_context(&self) {
        self.contexts.send_modify(|contexts| contexts.extend(Context::current()));
    }

    async fn wait_further_on(&self, hops: u32) {
        match hops {
            1 => _ = ProbeClient::new(self.next()).wait_at_gate(0, Vec::new()).await,
            _ => _ = WitnessClient::new(self.next()).wait_further_on(hops - 1).await,
        }
    }

    async fn note(&self, number: u64, padding: Vec<u8>) {
        self.record(number, padding).await;
        self.notes.send_modify(|notes| notes.push(number));
    }

    async fn note_after_gate(&self, number: u64) {
        self.wait_at_gate(0, Vec::new()).await;
        self.leave_context().await;
        self.note(number, Vec::new()).await;
    }
}
