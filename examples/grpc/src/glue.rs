//! All that it takes to move a tonic server and its clients to verbline.

use std::sync::Arc;

use anyhow::Result;
use hyper_util::rt::TokioIo;
use tonic::transport::{Channel, Endpoint, Server};
use verbline::{ByteListener, ByteStream, Connection};

use crate::service::{Mirror, MirrorServer};

pub const NAME: &str = "grpc";
/// So that HTTP/2 neither splits nor holds back a large message.
const FRAME: u32 = 1 << 20;
const WINDOW: u32 = 32 << 20;

/// Serves until the listener's node shuts down.
pub async fn serve(mirror: Arc<Mirror>, listener: ByteListener) -> Result<()> {
    let server = Server::builder()
        .max_frame_size(FRAME)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW);
    Ok(server.serve_with_incoming(MirrorServer::from_arc(mirror), listener).await?)
}

/// The channel opens another stream whenever it has lost one.
pub async fn channel(connection: Connection) -> Result<Channel> {
    let open = tower::service_fn(move |_| {
        let connection = connection.clone();
        async move { ByteStream::open(&connection, NAME).await.map(TokioIo::new) }
    });
    // tonic needs a URI, which is never dialled.
    Ok(Endpoint::from_static("http://verbline").connect_with_connector(open).await?)
}
