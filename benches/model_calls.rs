//! Makes pipelined 32-byte calls over the verbs transport on the adapter model, so that
//! `benches/compare` can count each side's instructions. Its argument is the number of calls.

use std::{env, time::Duration};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;
use verbline::{Idle, Node};
use verbline_ib::{Options, Rdma};
use verbline_ib_model::{Config, Fabric};

const IN_FLIGHT: u32 = 128;

#[derive(Serialize, Deserialize)]
#[repr(align(8))]
struct Payload(ByteArray<32>);

#[verbline::service]
trait Echo {
    async fn echo(&self, payload: Payload) -> Payload;
}

struct Mirror;

impl Echo for Mirror {
    async fn echo(&self, payload: Payload) -> Payload {
        payload
    }
}

async fn call_repeatedly(client: EchoClient, calls: u32, mark: u8) {
    for _ in 0..calls {
        let reply = client.echo(Payload(ByteArray::new([mark; 32]))).await.unwrap();
        assert!(*reply.0 == [mark; 32]);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let calls = env::args().nth(1).and_then(|calls| calls.parse().ok()).unwrap_or(IN_FLIGHT);
    let fabric = Fabric::immediate(Config { watch_buffers: false, ..Config::default() });
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let core = (0..).find(|&core| allowed.is_set(core)).unwrap();
    let start = async |address: &str| {
        let api = fabric.add_host(address.parse().unwrap()).spawn().api();
        // An idle spin would count as work, and a counted program is too slow for the timeouts.
        let builder = Node::builder().cores([core]).idle(Idle::SpinThenSleep(Duration::ZERO));
        let builder = builder.trusted_network(true).peer_timeout(Duration::from_secs(60));
        builder.start_with_rdma(Rdma::with_api(api, Options::default()).unwrap()).await.unwrap()
    };
    let (server, client) = (start("10.0.0.1").await, start("10.0.0.2").await);
    server.serve(EchoServer::new(Mirror)).unwrap();
    let address = server.listen("rdma://10.0.0.1:0").await.unwrap();
    let echo = EchoClient::new(client.connect(address).await.unwrap());
    let caller = |mark| client.spawn(call_repeatedly(echo.clone(), calls / IN_FLIGHT, mark as u8));
    for task in Vec::from_iter((0..IN_FLIGHT).map(caller)) {
        task.await.unwrap();
    }
}
