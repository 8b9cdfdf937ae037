//! The health check that every node answers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use crate::{
    Blob, Call, Connection, DecodeError, EncodeError, Error, Exchange, Handled, Handler,
    HandlerError, Method, MethodKind, Service, Signature, Writer,
};

pub(crate) static CHECK: [Method; 1] =
    [Method::new("verbline.health", MethodKind::Unary, true, || Ok(Signature::default()))];

/// What a node says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It wants calls.
    Serving,
    /// It would rather that calls went elsewhere, and still answers those that come.
    NotServing,
}

impl Connection {
    /// Asks the server how it is. The answer comes from its driver, so it shows that handlers can
    /// run. An overloaded server answers too, and one that is draining fails the check.
    pub fn health(&self) -> Call<'_, impl Exchange<Output = Result<Health, Error>> + use<>> {
        self.call(&CHECK[0], Question)
    }
}

struct Question;

impl Exchange for Question {
    type Output = Result<Health, Error>;

    fn encode(&mut self, _: &mut Writer<'_>) -> Result<(), EncodeError> {
        Ok(())
    }

    fn decode(reply: &[u8]) -> Result<Self::Output, DecodeError> {
        Ok(Ok(if reply == [0] { Health::Serving } else { Health::NotServing }))
    }

    fn fail(error: Error) -> Self::Output {
        Err(error)
    }
}

/// Set while the node is not serving.
#[derive(Clone, Default)]
pub(crate) struct Unwell(Arc<AtomicBool>);

impl Unwell {
    pub(crate) fn set(&self, health: Health) {
        self.0.store(health == Health::NotServing, Relaxed);
    }
}

impl Service for Unwell {
    fn methods(&self) -> &'static [Method] {
        &CHECK
    }

    fn handler(&self, _: &Method) -> Box<dyn Handler + '_> {
        Box::new(self.clone())
    }
}

impl Handler for Unwell {
    fn start(
        &mut self,
        _: &[u8],
        _: &mut Vec<Blob>,
        cx: &mut Context<'_>,
        reply: &mut Writer<'_>,
    ) -> Poll<Handled> {
        self.resume(cx, reply)
    }

    fn resume(&mut self, _: &mut Context<'_>, reply: &mut Writer<'_>) -> Poll<Handled> {
        let written = reply.write(&[self.0.load(Relaxed).into()]);
        Poll::Ready(written.map_err(|full| HandlerError::Reply(full.into()).into()))
    }
}
