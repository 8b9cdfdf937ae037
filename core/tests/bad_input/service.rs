//! What the server serves, in plain bytes.

use std::task::{Context, Poll};

use verbline_core::{
    Blob, DecodeError, EncodeError, Error, Exchange, Handler, HandlerError, Method, Pipe, Service,
    Writer,
};

pub static METHODS: [Method; 3] =
    [Method::named("echo"), Method::named("hang"), Method::named("inflate")];
pub static ECHO: &Method = &METHODS[0];
/// How many times `inflate` repeats its request.
const INFLATION: usize = 16;

pub struct Served;

impl Service for Served {
    fn methods(&self) -> &'static [Method] {
        &METHODS
    }

    fn handler(&self, method: &Method) -> Box<dyn Handler + '_> {
        let copies = match method.name() {
            "echo" => Some(1),
            "inflate" => Some(INFLATION),
            _ => None,
        };
        Box::new(Repeat(copies, None))
    }
}

/// Replies with this many copies of the request, or else holds a stream that it never reads.
struct Repeat(Option<usize>, Option<Pipe>);

type Polled = Poll<Result<(), Box<HandlerError>>>;

impl Handler for Repeat {
    fn start(
        &mut self,
        request: &[u8],
        _: &mut Vec<Blob>,
        _: &mut Context<'_>,
        reply: &mut Writer<'_>,
    ) -> Polled {
        let Some(copies) = self.0 else {
            self.1 = verbline_core::Context::current().unwrap().accept_pipe().ok();
            return Poll::Pending;
        };
        let written = (0..copies).try_for_each(|_| reply.write(request));
        Poll::Ready(written.map_err(|overflow| HandlerError::Reply(overflow.into()).into()))
    }

    fn resume(&mut self, _: &mut Context<'_>, _: &mut Writer<'_>) -> Polled {
        Poll::Pending
    }
}

pub struct Bytes(pub Vec<u8>);

impl Exchange for Bytes {
    type Output = Result<Vec<u8>, Error>;

    fn encode(&mut self, request: &mut Writer<'_>) -> Result<(), EncodeError> {
        Ok(request.write(&self.0)?)
    }

    fn decode(reply: &[u8]) -> Result<Self::Output, DecodeError> {
        Ok(Ok(reply.to_vec()))
    }

    fn fail(error: Error) -> Self::Output {
        Err(error)
    }
}
