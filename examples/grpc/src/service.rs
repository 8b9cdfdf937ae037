//! A tonic service that knows nothing of verbline.

use std::future::pending;

use prost::bytes::Bytes;
use tokio::sync::{Notify, watch};
use tonic::{Request, Response, Result, Streaming};

pub use self::{mirror_client::MirrorClient, mirror_server::MirrorServer};

include!(concat!(env!("OUT_DIR"), "/example.Mirror.rs"));

#[derive(Clone, PartialEq, prost::Message)]
pub struct Message {
    #[prost(bytes = "bytes", tag = "1")]
    pub payload: Bytes,
}

#[derive(Default)]
pub struct Mirror {
    /// Each call of `hang` holds a receiver for as long as it runs.
    pub hanging: watch::Sender<()>,
    pub arrived: Notify,
}

#[tonic::async_trait]
impl mirror_server::Mirror for Mirror {
    type EchoEachStream = Streaming<Message>;

    async fn echo(&self, request: Request<Message>) -> Result<Response<Message>> {
        Ok(Response::new(request.into_inner()))
    }

    async fn echo_each(
        &self,
        request: Request<Streaming<Message>>,
    ) -> Result<Response<Streaming<Message>>> {
        Ok(Response::new(request.into_inner()))
    }

    async fn hang(&self, _: Request<Message>) -> Result<Response<Message>> {
        let _running = self.hanging.subscribe();
        self.arrived.notify_one();
        pending().await
    }
}
