//! The streaming methods that the suites call.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures::{StreamExt, future, stream};
use serde::{Deserialize, Serialize};
use verbline::{Error, ErrorKind, Streaming};

use super::{
    pattern,
    probe::{Probe, Prober},
    until,
};

pub type Chunks = Streaming<Vec<u8>>;

/// The length of each item of a [`Tap`].
pub const ITEM: usize = 1024;

/// What a source does after its items.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Then {
    End,
    Fail,
    Panic,
    Hang,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Refusal {
    NoSuchFeed(String),
}

#[verbline::service]
pub trait Flow {
    async fn download(&self, lengths: Vec<usize>, then: Then) -> Streaming<Vec<u8>>;
    /// Returns `start` and the items, joined, or the kind of the error that ended them.
    async fn join(&self, items: Streaming<Vec<u8>>, start: Vec<u8>) -> Result<Vec<u8>, String>;
    async fn mirror(&self, items: Streaming<Vec<u8>>) -> Streaming<Vec<u8>>;
    /// Returns the server's tap. The only feed is `tap`.
    async fn subscribe(&self, feed: String) -> Result<Streaming<Vec<u8>>, Refusal>;
    async fn subscribe_after_gate(&self) -> Streaming<Vec<u8>>;
    /// Passes the gate, and then reads and checks `count` items of a tap.
    async fn take_after_gate(&self, items: Streaming<Vec<u8>>, count: usize);
    /// Has the next node mirror the items.
    async fn forward(&self, items: Streaming<Vec<u8>>) -> Streaming<Vec<u8>>;
    async fn panic_after_an_item(&self, items: Streaming<Vec<u8>>);
}

/// Makes endless streams, and tells how far they were read and whether they were dropped.
#[derive(Default)]
pub struct Tap(Arc<AtomicUsize>);

impl Tap {
    pub fn open(&self) -> Chunks {
        let produced = self.0.clone();
        Streaming::iter((0..).map(move |number| {
            produced.fetch_add(1, SeqCst);
            pattern(ITEM, number)
        }))
    }

    pub fn produced(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub async fn until_closed(&self) {
        until("the source is dropped", || Arc::strong_count(&self.0) == 1).await;
    }
}

/// Reads these items of a tap, and checks them.
pub async fn read_tap(items: &mut Chunks, numbers: std::ops::Range<usize>) {
    for number in numbers {
        let item = items.next().await.expect("a tap has no end").unwrap();
        assert!(item == pattern(ITEM, number as u64), "item {number} is not the one sent");
    }
}

/// An item of each length.
pub fn chunks(lengths: &[usize]) -> Vec<Vec<u8>> {
    (0..).zip(lengths).map(|(seed, &len)| pattern(len, seed)).collect()
}

pub fn source(lengths: &[usize], then: Then) -> Chunks {
    let ending = stream::once(async move {
        match then {
            Then::End => None,
            Then::Fail => Some(Err(Error::new(ErrorKind::Overloaded, "the source ran dry"))),
            Then::Panic => std::panic::resume_unwind(Box::new("asked to panic")),
            Then::Hang => future::pending().await,
        }
    });
    Streaming::fallible(
        stream::iter(chunks(lengths)).map(Ok).chain(ending.filter_map(future::ready)),
    )
}

/// Reads a stream out, and returns its items and how it ended.
pub async fn read_out(mut stream: Chunks) -> (Vec<Vec<u8>>, Result<(), Error>) {
    let mut items = Vec::new();
    loop {
        match stream.next().await {
            Some(Ok(item)) => items.push(item),
            Some(Err(error)) => {
                assert!(stream.next().await.is_none(), "an error is the last item");
                return (items, Err(error));
            }
            None => return (items, Ok(())),
        }
    }
}

impl Flow for Prober {
    async fn download(&self, lengths: Vec<usize>, then: Then) -> Chunks {
        source(&lengths, then)
    }

    async fn join(&self, items: Chunks, start: Vec<u8>) -> Result<Vec<u8>, String> {
        // On a task of its own, which outlives a cancelled handler and so sees how the stream ends.
        let ends = self.upload_ends.clone();
        let reader = tokio::spawn(async move {
            let (items, end) = read_out(items).await;
            let end = end.map_err(|error| error.kind());
            ends.send_modify(|ends| ends.push(end));
            end.map(|()| items.concat()).map_err(|kind| format!("{kind:?}"))
        });
        Ok([start, reader.await.unwrap()?].concat())
    }

    async fn mirror(&self, items: Chunks) -> Chunks {
        items
    }

    async fn subscribe(&self, feed: String) -> Result<Chunks, Refusal> {
        if feed == "tap" { Ok(self.tap.open()) } else { Err(Refusal::NoSuchFeed(feed)) }
    }

    async fn subscribe_after_gate(&self) -> Chunks {
        self.wait_at_gate(0, Vec::new()).await;
        self.tap.open()
    }

    async fn take_after_gate(&self, mut items: Chunks, count: usize) {
        self.wait_at_gate(0, Vec::new()).await;
        read_tap(&mut items, 0..count).await;
    }

    async fn forward(&self, items: Chunks) -> Chunks {
        FlowClient::new(self.next()).mirror(items).await.unwrap()
    }

    async fn panic_after_an_item(&self, mut items: Chunks) {
        items.next().await;
        self.panic(false).await;
    }
}
