//! Handlers that take their arguments and give their result still encoded.

use std::{
    mem,
    task::{self, Poll, ready},
};

use verbline_core::{
    Blob, Body, Boxed, Context, Error, Handled, Handler, HandlerError, Response, Writer,
};

pub(crate) type Answer = Boxed<Result<Response, Error>>;

pub(crate) fn from_fn<'s>(
    begin: impl Fn(Body, Context) -> Answer + Send + 's,
) -> Box<dyn Handler + 's> {
    Box::new(FromFn { begin, running: None })
}

struct FromFn<F> {
    begin: F,
    running: Option<Answer>,
}

impl<F: Fn(Body, Context) -> Answer + Send> Handler for FromFn<F> {
    fn start(
        &mut self,
        request: &[u8],
        blobs: &mut Vec<Blob>,
        cx: &mut task::Context<'_>,
        reply: &mut Writer<'_>,
    ) -> Poll<Handled> {
        let body = Body { head: request.to_vec(), blobs: mem::take(blobs) };
        let context = Context::current().expect("a node runs a handler inside its call");
        self.running = Some((self.begin)(body, context));
        self.resume(cx, reply)
    }

    fn resume(&mut self, cx: &mut task::Context<'_>, reply: &mut Writer<'_>) -> Poll<Handled> {
        let answer = ready!(self.running.as_mut().expect("it has started").as_mut().poll(cx));
        self.running = None;
        let body = answer.map_err(HandlerError::Failed)?.body;
        Poll::Ready(reply.append(body).map_err(|full| HandlerError::Reply(full.into()).into()))
    }
}
