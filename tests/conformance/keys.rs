//! Named keys: who is calling, rotation, and secrecy.

use std::cell::Cell;

use verbline::{ClusterKey, ErrorKind, Keyring, Node};

use crate::support::{
    expect_error, logs,
    probe::ProbeClient,
    rig::{Rig, Side},
    until,
    witness::WitnessClient,
};

fn keys<const N: usize>() -> [ClusterKey; N] {
    std::array::from_fn(|_| ClusterKey::generate().unwrap())
}

fn keyring(keys: &[(&str, &ClusterKey)]) -> Keyring {
    keys.iter().fold(Keyring::default(), |ring, &(name, key)| ring.with(name, key.clone()))
}

/// The server's name for the key that `node` proves on a new connection.
async fn name_of(node: &Node, address: &str) -> Result<String, verbline::Error> {
    Ok(WitnessClient::new(node.connect(address).await?).look().await?.key_name.unwrap())
}

pub async fn a_handler_learns_which_key_its_caller_proved(rig: &Rig) {
    let [risk, audit] = keys();
    let server =
        rig.server(|node| node.named_key("risk", risk.clone()).named_key("audit", audit.clone()));
    let server = server.await;
    for (key, name) in [(&audit, "audit"), (&risk, "risk")] {
        // What a client calls its key counts for nothing.
        let node = rig.node(Side::Client, |node| node.named_key("risk", key.clone())).await;
        assert_eq!(name_of(&node, &server.address).await.unwrap(), name);
    }
    let (open, _node, client) = rig.trio(WitnessClient::new).await;
    assert_eq!(client.look().await.unwrap().key_name, None);
    expect_error(open.node.set_keys(risk.into()).await, ErrorKind::Config, "first key");
    expect_error(server.node.set_keys(Keyring::default()).await, ErrorKind::Config, "its last");
}

pub async fn keys_rotate_without_a_failed_call(rig: &Rig) {
    let [old, new] = keys();
    let server = rig.server(|node| node.named_key("old", old.clone())).await;
    let node = rig.node(Side::Client, |node| node.key(old.clone())).await;
    let client = ProbeClient::new(node.connect(&server.address).await.unwrap());
    let (calls, done) = (Cell::new(0), Cell::new(false));
    let traffic = async {
        while !done.get() {
            assert_eq!(client.record(calls.replace(calls.get() + 1), Vec::new()).await.unwrap(), 1);
            tokio::task::yield_now().await;
        }
    };
    let rotate = async {
        let (old, new) = (("old", &old), ("new", &new));
        for (ring, proved) in [(&[old, new][..], "old"), (&[new, old], "new"), (&[new], "new")] {
            for (it, step_is_done) in [(&server.node, false), (&node, true)] {
                it.set_keys(keyring(ring)).await.unwrap();
                let name = name_of(&node, &server.address).await.unwrap();
                assert!(!step_is_done || name == proved, "{name}");
            }
            let before = calls.get();
            until("a call has been answered", || calls.get() > before + 1).await;
        }
        done.set(true);
    };
    tokio::join!(traffic, rotate);
    let straggler = rig.dial(&server.address, |node| node.key(old)).await;
    expect_error(straggler, ErrorKind::Refused, "different cluster keys");
}

pub async fn expelling_a_key_ends_only_its_connections(rig: &Rig) {
    let [good, leaked] = keys();
    let both = |node: verbline::Builder| {
        node.named_key("good", good.clone()).named_key("leaked", leaked.clone()).engines(2)
    };
    let server = rig.server(both).await;
    let connect = async |key: &ClusterKey| {
        rig.connect(&server.address, |node| node.key(key.clone())).await.unwrap()
    };
    let (thief, _accomplice) = (connect(&leaked).await, connect(&leaked).await);
    let friend = connect(&good).await;
    let expel = async {
        server.prober.until_waiting(2).await;
        server.node.set_keys(keyring(&[("good", &good)])).await.unwrap();
        assert_eq!([server.node.expel("leaked"), server.node.expel("unknown")], [2, 0]);
        server.prober.until_waiting(1).await;
        server.prober.permits.add_permits(1);
    };
    let (stolen, honest, ()) =
        tokio::join!(thief.wait_at_gate(1, Vec::new()), friend.wait_at_gate(2, Vec::new()), expel);
    assert!(expect_error(stolen, ErrorKind::PeerLost, "no longer accepts").may_have_run());
    assert_eq!(honest.unwrap(), 2);
    expect_error(thief.echo(Vec::new()).await, ErrorKind::Refused, "different cluster keys");
}

pub async fn keys_and_metadata_stay_out_of_logs_and_debug_output(rig: &Rig) {
    logs::capture();
    let ([key, wrong], token) = (keys(), format!("token-{:x}", fastrand::u64(..)));
    let name = format!("name-{:x}", fastrand::u64(..));
    let builder = rig.builder(Side::Client).key(key.clone());
    let server = rig.server(|node| node.named_key(&name, key.clone())).await;
    let refused = rig.dial(&server.address, |node| node.key(wrong.clone())).await;
    let connection = rig.dial(&server.address, |node| node.key(key.clone())).await.unwrap();
    let connection = connection.with_metadata("authorization", &token);
    WitnessClient::new(connection.clone()).leave_context().await.unwrap();
    let failed = ProbeClient::new(connection.clone()).panic(true).await;
    let ring = keyring(&[("a", &key), ("b", &wrong)]);
    server.node.set_keys(ring.clone()).await.unwrap();
    logs::until_logged(&["admitted", &name]).await;

    let context = server.prober.until_context().await;
    let values = (&builder, &server.node, &refused, &connection, &failed, &ring, &context);
    let shown = format!("{values:?} {:?} {}", context.metadata(), logs::text()).to_lowercase();
    assert!(!shown.contains(&token));
    for digits in [key.reveal(), wrong.reveal()] {
        let byte = |at: usize| u8::from_str_radix(&digits[2 * at..][..2], 16).unwrap().to_string();
        let as_numbers = (0..6).map(byte).collect::<Vec<_>>().join(", ");
        assert!(!shown.contains(&digits[..12]) && !shown.contains(&as_numbers));
    }
}
