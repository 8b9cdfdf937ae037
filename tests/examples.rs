//! Runs the examples of remote memory, which check their own results, on every transport.

#[path = "../examples/block_server/main.rs"]
#[expect(dead_code, reason = "its `main`")]
mod block_server;
#[path = "../examples/kv_store/main.rs"]
#[expect(dead_code, reason = "its `main`")]
mod kv_store;

use std::{env, io::Write};

use anyhow::Result;
use clap::Parser;
use kv_store::slot::{SIZE, Slot};
use libtest_mimic::{Arguments, Trial};
use tempfile::NamedTempFile;
use tokio::runtime::Runtime;

/// More than the server's buffers hold, and not whole sectors.
const LARGE_FILE: usize = (3 << 20) + 1001;

fn main() {
    let over = |transport| {
        let trial = |name, example: fn(&str) -> Result<()>| {
            let run = move || example(transport).map_err(|error| format!("{error:#}").into());
            Trial::test(format!("{name}_over_{transport}"), run)
                .with_ignored_flag(transport == "rdma" && !in_lab())
        };
        [trial("kv_store", kv_store), trial("block_server", block_server)]
    };
    // The emulated CPU is slow, so the guest runs only what the host cannot.
    let transports: &[_] = if in_lab() { &["rdma"] } else { &["shm", "tcp", "rdma"] };
    let mut trials = Vec::from_iter(transports.iter().copied().flat_map(over));
    trials.push(Trial::test("a_slot_with_any_byte_of_another_put_is_torn", || {
        a_slot_with_any_byte_of_another_put_is_torn();
        Ok(())
    }));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn in_lab() -> bool {
    env::var_os("VERBLINE_LAB").is_some()
}

fn address(transport: &str) -> String {
    match transport {
        "shm" => format!("shm://verbline-example-{:x}", fastrand::u64(..)),
        "tcp" => "tcp://127.0.0.1:0".into(),
        _ => {
            assert!(in_lab(), "this address exists only inside lab/vm");
            "rdma://10.77.0.1:0".into()
        }
    }
}

fn kv_store(transport: &str) -> Result<()> {
    let options =
        kv_store::Options::try_parse_from(["kv_store", "--puts=200", &address(transport)])?;
    Runtime::new()?.block_on(kv_store::run(options))
}

fn block_server(transport: &str) -> Result<()> {
    for len in [LARGE_FILE].into_iter().chain((transport == "shm").then_some(0)) {
        let (mut file, mut bytes) = (NamedTempFile::new()?, vec![0; len]);
        fastrand::Rng::with_seed(0).fill(&mut bytes);
        file.write_all(&bytes)?;
        let file = format!("--file={}", file.path().display());
        let address = address(transport);
        let options = block_server::Options::try_parse_from(["block_server", &file, &address])?;
        Runtime::new()?.block_on(block_server::run(options))?;
    }
    Ok(())
}

/// Whether a race tears a read is chance, so this tears them on purpose.
fn a_slot_with_any_byte_of_another_put_is_torn() {
    let [old, new] = [1, 2].map(|byte| Slot::Entry("key", &[byte; 900]).encode().unwrap());
    assert_eq!(Slot::decode(&old), Some(Slot::Entry("key", &[1; 900])));
    for at in (0..SIZE).filter(|&at| old[at] != new[at]) {
        let mut mixed = old;
        mixed[at] = new[at];
        assert_eq!(Slot::decode(&mixed), None, "at {at}");
    }
}
