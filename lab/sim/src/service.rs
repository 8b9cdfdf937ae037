//! The service that every node answers, which does what each call's plan says.

use std::{future, panic, pin::pin, sync::Arc};

use futures::future::select;
use verbline::{Bytes, Context, MemoryHandle};

use crate::{
    memory,
    record::{HandlerRecord, Recorder, Rule},
    user::User,
    workload::{Behaviour, CallPlan},
};

#[verbline::service]
pub(crate) trait Scripted {
    async fn perform(&self, call: usize, payload: Bytes, grant: Option<MemoryHandle>) -> Bytes;
}

/// Bytes that differ with the call, the direction and their position.
pub(crate) fn payload(call: usize, is_reply: bool, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(2 * call as u64 + u64::from(is_reply)).fill(&mut bytes);
    bytes
}

/// Its user has connections of its own. The calls on those relay no further, so they cannot wait
/// in a circle for room in each other's windows.
pub(crate) struct Performer(pub(crate) Arc<User>);

impl Scripted for Performer {
    /// The work on the grant is dropped wherever it stands when the reply is ready.
    async fn perform(&self, call: usize, request: Bytes, grant: Option<MemoryHandle>) -> Bytes {
        let remote = grant.zip(Context::current()).map(|(grant, it)| it.peer().open(grant));
        let work = pin!(async {
            if let Some(remote) = remote {
                _ = memory::work_on(remote, &self.0.recorder).await;
            }
            future::pending().await
        });
        let reply = pin!(self.follow_plan(call, request));
        memory::place(call, select(work, reply).await.factor_first().0)
    }
}

impl Performer {
    async fn follow_plan(&self, call: usize, request: Bytes) -> Vec<u8> {
        let recorder = &*self.0.recorder;
        let Some((plan, mut running)) = Running::start(recorder, call) else {
            recorder.report(Rule::BytesAreIntact, format_args!("call {call} was never made"));
            return Vec::new();
        };
        if request != payload(call, false, plan.request_len) {
            recorder.report(Rule::BytesAreIntact, format_args!("request {call} is corrupt"));
        }
        match plan.handler {
            Behaviour::Replies { after } => recorder.clock.sleep(after).await,
            Behaviour::Panics { after } => {
                recorder.clock.sleep(after).await;
                // Skips the panic hook, which would print.
                panic::resume_unwind(Box::new("as planned"));
            }
            Behaviour::Hangs => future::pending().await,
            Behaviour::Relays { to } => _ = self.0.call_server(to, true).await,
        }
        running.replied = true;
        payload(call, true, plan.reply_len)
    }
}

/// Records the end of a handler, however it comes.
struct Running<'a> {
    recorder: &'a Recorder,
    call: usize,
    place: usize,
    replied: bool,
}

impl<'a> Running<'a> {
    fn start(recorder: &'a Recorder, call: usize) -> Option<(CallPlan, Self)> {
        let mut record = recorder.record();
        let (turn, started) = (record.handlers_started, recorder.clock.now());
        record.handlers_started += 1;
        let entry = record.calls.get_mut(call)?;
        entry.handlers.push(HandlerRecord { turn, started, ended: None, replied: false });
        Some((entry.plan, Self { recorder, call, place: entry.handlers.len() - 1, replied: false }))
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let handler = &mut self.recorder.record().calls[self.call].handlers[self.place];
        (handler.ended, handler.replied) = (Some(self.recorder.clock.now()), self.replied);
    }
}
