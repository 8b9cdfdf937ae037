//! Byte streams and their listeners.

use std::{
    io::{self, IoSlice},
    time::Duration,
};

use futures::{StreamExt, future::join_all};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use verbline::{ByteListener, ByteStream, ClusterKey, Connection, ErrorKind, Node};

use crate::support::{
    expect_error, pattern,
    rig::{Rig, Side},
    until,
};

struct Ends {
    server: Node,
    listener: ByteListener,
    client: Node,
    connection: Connection,
}

impl Ends {
    async fn new(rig: &Rig) -> Self {
        let key = ClusterKey::generate().unwrap();
        let server = rig.node(Side::Server, |node| node.named_key("shop", key.clone())).await;
        let listener = server.accept_streams("test").unwrap();
        let address = server.listen(rig.new_address()).await.unwrap();
        let client = rig.node(Side::Client, |node| node.key(key)).await;
        let connection = client.connect(address).await.unwrap();
        Self { server, listener, client, connection }
    }

    /// The client's end, and the server's.
    async fn open(&mut self) -> (ByteStream, ByteStream) {
        let near = ByteStream::open(&self.connection, "test").await.unwrap();
        (near, self.listener.accept().await.unwrap())
    }

    async fn until_nothing_is_held(&self) {
        let holds_nothing = |node: &Node| {
            let stats = node.stats();
            stats.streams + stats.calls_made + stats.calls_served == 0
        };
        until("the streams are gone", || {
            holds_nothing(&self.client) && holds_nothing(&self.server)
        })
        .await;
    }
}

async fn read_all(mut stream: impl AsyncReadExt + Unpin) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await.map(|_| bytes)
}

pub async fn streams_echo_side_by_side(rig: &Rig) {
    let mut ends = Ends::new(rig).await;
    let mut echoes = Vec::new();
    for (seed, len) in (0..).zip([0, 1, 9_000, 400_000]) {
        let (near, far) = ends.open().await;
        tokio::spawn(async move {
            let (mut from, mut to) = tokio::io::split(far);
            tokio::io::copy(&mut from, &mut to).await.unwrap();
        });
        echoes.push(async move {
            let ((from, mut to), bytes) = (tokio::io::split(near), pattern(len, seed));
            let write = async {
                let (mut left, mut dice) = (&bytes[..], fastrand::Rng::with_seed(seed));
                while !left.is_empty() {
                    let slices = left.chunks(1 << dice.u32(..16)).take(5).map(IoSlice::new);
                    let slices = Vec::from_iter([IoSlice::new(&[])].into_iter().chain(slices));
                    left = &left[to.write_vectored(&slices).await.unwrap()..];
                }
                to.shutdown().await.unwrap();
            };
            let (echo, ()) = tokio::join!(read_all(from), write);
            assert!(echo.unwrap() == bytes, "the echo of {len} bytes differs");
        });
    }
    join_all(echoes).await;
    ends.until_nothing_is_held().await;
}

pub async fn what_was_written_before_a_drop_arrives(rig: &Rig) {
    let (mut ends, bytes) = (Ends::new(rig).await, pattern(600_000, 1));
    for client_writes in [true, false] {
        let (near, far) = ends.open().await;
        let (mut writer, mut reader) = if client_writes { (near, far) } else { (far, near) };
        let write = async {
            writer.write_all(&bytes).await.unwrap();
            drop(writer);
        };
        assert!(tokio::join!(read_all(&mut reader), write).0.unwrap() == bytes);
        // More than a window, so it cannot be taken before the news has come.
        let refused = reader.write_all(&bytes).await.unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::BrokenPipe, "{refused}");
    }
    ends.until_nothing_is_held().await;

    let (mut near, far) = ends.open().await;
    near.write_all(&bytes[..20_000]).await.unwrap();
    drop((near, ends.connection, ends.client));
    assert!(read_all(far).await.unwrap() == bytes[..20_000]);
}

pub async fn a_half_closed_stream_outlasts_every_timeout(rig: &Rig) {
    const TIMEOUT: Duration = Duration::from_millis(100);
    let mut ends = Ends::new(rig).await;
    let hasty = ends.connection.with_timeout(TIMEOUT).with_metadata("tenant", "acme");
    // The timeout does bound opening, which a busy machine can miss.
    let mut near = loop {
        match ByteStream::open(&hasty, "test").await {
            Ok(stream) => break stream,
            Err(error) => assert_eq!(error.kind(), ErrorKind::DeadlineExceeded),
        }
    };
    near.write_all(b"question").await.unwrap();
    near.shutdown().await.unwrap();
    assert_eq!(near.write(b"more").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    let mut far = loop {
        let mut far = ends.listener.accept().await.unwrap();
        if read_all(&mut far).await.is_ok_and(|bytes| bytes == b"question") {
            break far;
        }
    };
    let context = far.context().unwrap();
    assert_eq!((context.key_name(), context.deadline()), (Some("shop"), None));
    assert_eq!(context.metadata().get("tenant"), Some("acme"));
    assert!(near.context().is_none() && !context.peer_address().is_empty());

    assert!(tokio::time::timeout(3 * TIMEOUT, near.read_u8()).await.is_err());
    far.write_all(b"answer").await.unwrap();
    far.shutdown().await.unwrap();
    assert_eq!(read_all(near).await.unwrap(), b"answer");
}

pub async fn a_name_has_one_listener_with_a_bounded_backlog(rig: &Rig) {
    let mut ends = Ends::new(rig).await;
    let connection = ends.connection.clone();
    let open = |name| ByteStream::open(&connection, name);
    expect_error(ends.server.accept_streams("test"), ErrorKind::Config, "already accepts");
    expect_error(open("other").await, ErrorKind::UnknownMethod, "no streams named \"other\"");

    let mut waiting = join_all((0..1024).map(|_| async { open("test").await.unwrap() })).await;
    assert!(!expect_error(open("test").await, ErrorKind::Overloaded, "1024").may_have_run());
    ends.listener = ends.server.accept_streams("other").unwrap();
    let reset = read_all(waiting.pop().unwrap()).await.unwrap_err();
    assert_eq!(reset.kind(), io::ErrorKind::ConnectionReset, "{reset}");
    expect_error(open("test").await, ErrorKind::UnknownMethod, "no streams named \"test\"");

    ends.listener = ends.server.accept_streams("test").unwrap();
    drop((ends.open().await, waiting));
    ends.until_nothing_is_held().await;
}

pub async fn shutting_down_ends_the_listener_and_fails_the_streams(rig: &Rig) {
    let mut ends = Ends::new(rig).await;
    let (near, far) = ends.open().await;
    ends.server.shutdown();
    assert!(ends.listener.next().await.is_none());
    expect_error(ends.listener.accept().await, ErrorKind::Closed, "shut down");
    assert_eq!(read_all(near).await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    assert_eq!(read_all(far).await.unwrap_err().kind(), io::ErrorKind::ConnectionAborted);
}
