//! Moves items into and out of a pipe.

use std::{
    future::poll_fn,
    mem,
    task::{Context, Poll, ready},
};

use futures_util::StreamExt;
use verbline_core::{DecodeError, EncodeError, Error, ErrorKind, Pipe, yield_once};

use super::Streaming;
use crate::{
    codec::{append, decode},
    field::{Field, Message},
};

const LENGTH: usize = size_of::<u32>();
/// Items that are ready at once share a write, up to this many bytes or items.
const BATCH_BYTES: usize = 64 * 1024;
const BATCH_ITEMS: usize = 1024;

/// The bytes that have been read from a pipe and not decoded.
pub struct Inflow {
    pipe: Pipe,
    /// At the client, where dropping the stream cancels the call.
    cancels: bool,
    bytes: Vec<u8>,
    decoded: usize,
    spare: Vec<u8>,
}

impl Inflow {
    pub(super) fn new(pipe: Pipe, cancels: bool) -> Self {
        Self { pipe, cancels, bytes: Vec::new(), decoded: 0, spare: Vec::new() }
    }

    /// Reads the byte that begins a result, and returns whether there was one.
    pub(super) async fn begins(&mut self) -> Result<bool, Error> {
        let begins = poll_fn(|cx| self.poll_more(cx)).await?;
        self.decoded = begins.into();
        Ok(begins)
    }

    pub(super) fn into_stream<T: Message>(self) -> Streaming<T> {
        let mut open = Some(self);
        Streaming::from_fn(move |cx| {
            let Some(inflow) = &mut open else { return Poll::Ready(None) };
            let item = ready!(inflow.poll_item(cx)).map_err(|error| inflow.pipe.blame(error));
            open.take_if(|_| !matches!(item, Ok(Some(_))));
            Poll::Ready(item.transpose())
        })
    }

    fn poll_item<T: Message>(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<T>, Error>> {
        loop {
            if let Some((length, rest)) = self.bytes[self.decoded..].split_first_chunk() {
                let length = u32::from_le_bytes(*length) as usize;
                if length > self.pipe.longest_message() {
                    return Poll::Ready(Err(too_large()));
                } else if let Some(item) = rest.get(..length) {
                    self.decoded += LENGTH + length;
                    return Poll::Ready(
                        decode(item).map(|Field(item)| Some(item)).map_err(unreadable),
                    );
                }
            }
            if !ready!(self.poll_more(cx))? {
                let is_whole = self.decoded == self.bytes.len();
                let torn = || unreadable(DecodeError("the stream ends inside it".into()));
                return Poll::Ready(is_whole.then_some(None).ok_or_else(torn));
            }
        }
    }

    /// Returns whether there was more.
    fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Error>> {
        ready!(self.pipe.poll_read(cx, &mut self.spare))?;
        let more = !self.spare.is_empty();
        self.bytes.drain(..mem::take(&mut self.decoded));
        if self.bytes.is_empty() {
            mem::swap(&mut self.bytes, &mut self.spare);
        } else {
            self.bytes.append(&mut self.spare);
        }
        Poll::Ready(Ok(more))
    }
}

impl Drop for Inflow {
    fn drop(&mut self) {
        if self.cancels {
            self.pipe.close(Error::new(ErrorKind::Aborted, "the stream was dropped"));
        }
    }
}

/// Writes `batch` and then every item, and waits until the link has taken them. It stops quietly if
/// the call ends first, and fails only with an error of the items themselves.
pub(super) async fn pour<T: Message>(
    pipe: &Pipe,
    mut items: Streaming<T>,
    mut batch: Vec<u8>,
) -> Result<(), Error> {
    loop {
        let mut end = None;
        let filled = poll_fn(|cx| {
            for _ in 0..BATCH_ITEMS {
                match items.poll_next_unpin(cx) {
                    Poll::Ready(Some(item)) => {
                        end = item.and_then(|item| push(&mut batch, item, pipe)).err().map(Err);
                    }
                    Poll::Ready(None) => end = Some(Ok(())),
                    Poll::Pending if batch.is_empty() => {
                        return pipe.poll_closed(cx).map(|()| false);
                    }
                    Poll::Pending => return Poll::Ready(false),
                }
                if end.is_some() || batch.len() >= BATCH_BYTES {
                    break;
                }
            }
            Poll::Ready(true)
        });
        let may_have_more = filled.await;
        let is_over = batch.is_empty() && !may_have_more;
        if is_over || write_all(pipe, &batch).await.is_err() {
            return Ok(());
        }
        batch.clear();
        if let Some(end) = end {
            return end;
        }
        if may_have_more {
            yield_once().await;
        }
    }
}

async fn write_all(pipe: &Pipe, mut bytes: &[u8]) -> Result<(), Error> {
    while !bytes.is_empty() {
        bytes = &bytes[poll_fn(|cx| pipe.poll_write(cx, bytes)).await?..];
    }
    poll_fn(|cx| pipe.poll_flush(cx)).await
}

fn push<T: Message>(batch: &mut Vec<u8>, item: T, pipe: &Pipe) -> Result<(), Error> {
    let start = batch.len();
    batch.extend([0; LENGTH]);
    let encoded = append(&Field(item), batch);
    let length = batch.len() - start - LENGTH;
    let error = match encoded {
        Ok(()) if length <= pipe.longest_message() => {
            batch[start..][..LENGTH].copy_from_slice(&(length as u32).to_le_bytes());
            return Ok(());
        }
        Ok(()) | Err(EncodeError::TooLarge) => too_large(),
        Err(EncodeError::Invalid(why)) => {
            Error::new(ErrorKind::Codec, format!("cannot encode an item of the stream: {why}"))
        }
    };
    batch.truncate(start);
    Err(error)
}

fn unreadable(DecodeError(why): DecodeError) -> Error {
    let message = format!("cannot read an item of the stream: {why}");
    Error::new(ErrorKind::Codec, message).with_may_have_run(true)
}

fn too_large() -> Error {
    let message = "an item of the stream is over max_message_size; raise it at both ends";
    Error::new(ErrorKind::TooLarge, message).with_may_have_run(true)
}
