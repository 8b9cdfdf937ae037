//! Remote memory under revocation, dropped futures, failed links and lost peers.

use std::{
    cell::Cell,
    env, io, mem,
    process::{self, Command},
};

use futures::{FutureExt, future::join_all};
use rustix::process::{Pid, WaitOptions, waitpid};
use tokio::task::yield_now;
use verbline::{Atomics, Builder, ErrorKind, Rights};

use crate::{
    memory::round_trip,
    memory_desk::{Clerk, DeskClient, DeskServer, Ends, blank, contents, every_right, filled},
    support::{
        SHORT_PEER_TIMEOUT, expect_error, pattern,
        process::ServerProcess,
        rig::{Drive, Medium, Rig, Side, in_lab},
        until,
    },
};

const DESK: &str = "VERBLINE_TEST_DESK";

/// Serves a desk until standard input closes and exits, if this process was started for that.
pub fn serve_if_asked() {
    let Ok(address) = env::var(DESK) else { return };
    let medium = if address.starts_with("rdma") { Medium::SoftRoce } else { Medium::Shm };
    let rig = Rig::new(medium, Drive::Workers);
    let runtime = rig.runtime();
    let node = runtime.block_on(rig.node(Side::Server, |node| node));
    node.serve(DeskServer::new(Clerk::default())).unwrap();
    println!("{}", runtime.block_on(node.listen(&address)).unwrap());
    io::stdin().lines().for_each(drop);
    process::exit(0);
}

async fn desk_in_a_process(rig: &Rig, tune: fn(Builder) -> Builder) -> (ServerProcess, DeskClient) {
    let (address, mut command) = (rig.new_address(), Command::new(env::current_exe().unwrap()));
    command.env(DESK, &address);
    let server = ServerProcess::start_with(&address, command);
    let desk = DeskClient::new(rig.dial(&server.address, tune).await.unwrap());
    (server, desk)
}

async fn yield_times(count: usize) {
    for _ in 0..count {
        yield_now().await;
    }
}

pub async fn nothing_gets_past_a_revocation(rig: &Rig) {
    const LEN: usize = 100_000;
    let (mut ends, mut region) = (Ends::new(rig).await, blank(LEN));
    for round in 0..if in_lab() { 2 } else { 12 } {
        region.fill(1);
        let (place, shared) = (region.as_ptr(), region.share());
        let (grant, remote) = ends.grant(&shared, .., every_right()).await;
        let transfers = tokio::spawn(async move {
            let mut local = blank(LEN);
            loop {
                let read = remote.read(0, &mut local).await;
                assert!(!local.contains(&2), "a read saw the reused memory");
                local.fill(1);
                if let Err(error) = read.and(remote.write(0, &mut local).await) {
                    return assert_eq!(error.kind(), ErrorKind::Revoked, "{error}");
                }
            }
        });
        for _ in 0..round % 4 {
            ends.desk.introduce().await.unwrap();
        }
        grant.revoke().await.unwrap();
        region = shared.into_region().unwrap();
        region.fill(2);
        transfers.await.unwrap();
        ends.desk.introduce().await.unwrap();
        assert!(region.as_ptr() == place && !region.contains(&1), "a write landed late");
        ends.swap();
    }
    ends.until_nothing_is_held().await;
}

pub async fn dropped_and_forgotten_reads_leave_the_region_alone(rig: &Rig) {
    const LEN: usize = 200_000;
    let (ends, mut local) = (Ends::new(rig).await, blank(LEN));
    let (_shared, grant, remote) = ends.share(LEN).await;
    for turns in [0, 1, 3, 10] {
        tokio::select! {
            biased;
            result = remote.read(0, &mut local) => result.unwrap(),
            () = yield_times(turns) => {}
        }
        local.fill(7);
        until("the read has ended", || ends.client.stats().operations == 0).await;
        assert!(*local == [7; LEN]);
    }
    let mut read = remote.read(0, &mut local).boxed();
    let has_ended = (&mut read).now_or_never().is_some();
    mem::forget(read);
    assert_eq!(local.len(), if has_ended { LEN } else { 0 });
    grant.revoke().await.unwrap();
    ends.client.shutdown();
}

pub async fn operations_survive_killed_queue_pairs(rig: &Rig) {
    let (mut ends, rounds) = (Ends::new(rig).await, if in_lab() { 1 } else { 8 });
    for _ in 0..2 {
        let ((_shared, mut grant, remote), counter) = (ends.share(70_000).await, blank(8).share());
        let (_grant, counts) = ends.grant(&counter, .., every_right()).await;
        for round in 0..rounds {
            let strike = async {
                yield_times(round * round).await;
                ends.desk.as_ref().break_link();
            };
            let (adds, mut nothing) = (join_all((0..10).map(|_| counts.fetch_add(0, 1))), blank(0));
            let notify = remote.write_and_notify(0, &mut nothing, round as u64);
            let (_, adds, notified, ()) =
                tokio::join!(round_trip(&remote, 60_000 + round), adds, notify, strike);
            assert!(adds.iter().all(Result::is_ok) && notified.is_ok());
            assert_eq!(grant.notified().await.unwrap(), round as u64);
        }
        assert_eq!(counter.load(0).unwrap(), 10 * rounds as u64);
        assert!(grant.notified().now_or_never().is_none());
        ends.swap();
    }
    ends.until_nothing_is_held().await;
}

pub async fn an_adapters_atomic_is_never_repeated(rig: &Rig) {
    let (ends, shared) = (Ends::new(rig).await, blank(8).share_with(Atomics::Adapter));
    let (_grant, remote) = ends.grant(&shared, .., Rights::ATOMIC).await;
    let (done, unknown) = (Cell::new(0), Cell::new(0));
    let add = async |at| {
        if at == 50 {
            ends.desk.as_ref().break_link();
        }
        match remote.fetch_add(0, 1).await {
            Ok(_) => done.update(|count| count + 1),
            result => {
                assert!(expect_error(result, ErrorKind::OutcomeUnknown, "link").may_have_run());
                unknown.update(|count| count + 1);
            }
        }
    };
    join_all((0..100).map(add)).await;
    let total = remote.fetch_add(0, 0).await.unwrap();
    assert!((done.get()..=done.get() + unknown.get()).contains(&total));
    assert_eq!(shared.load(0).unwrap(), total);
}

pub async fn a_stopped_owner_is_needed_only_by_emulation(rig: &Rig) {
    let (mut server, desk) = desk_in_a_process(rig, |node| node).await;
    let remote = desk.as_ref().peer().open(desk.lend(5000).await.unwrap());
    let (hasty, mut local) = (remote.clone().with_timeout(SHORT_PEER_TIMEOUT / 20), blank(5000));
    remote.read(0, &mut local).await.unwrap();
    server.stop();
    if rig.medium == Medium::Tcp {
        expect_error(hasty.read(0, &mut local).await, ErrorKind::DeadlineExceeded, "timeout");
    } else {
        round_trip(&remote, 4000).await;
    }
    let timed_out = expect_error(hasty.fetch_add(0, 1).await, ErrorKind::DeadlineExceeded, "");
    assert!(timed_out.may_have_run());

    let (lost, ()) = tokio::join!(remote.fetch_add(0, 1), async { server.kill() });
    expect_error(lost, ErrorKind::PeerLost, "");
    expect_error(remote.read(0, &mut local).await, ErrorKind::PeerLost, "session has ended");
}

pub async fn a_killed_peer_frees_its_grants(rig: &Rig) {
    let (mut server, desk) = desk_in_a_process(rig, |node| node).await;
    let shared = filled(5000, 0).share();
    let mut grant = shared.grant(&desk.as_ref().peer(), .., every_right()).unwrap();
    desk.pass(grant.handle()).await.unwrap();
    server.kill();
    expect_error(grant.notified().await, ErrorKind::Revoked, "session");
    assert!(*shared.into_region().unwrap() == pattern(5000, 0));
}

pub async fn a_writer_lost_in_mid_copy_retires_its_range(rig: &Rig) {
    const LEN: usize = 4 << 20;
    let (server, desk) = desk_in_a_process(rig, |node| node.peer_timeout(SHORT_PEER_TIMEOUT)).await;
    let mut region = blank(LEN + 1);
    let (neighbour, place, shared) = (region.split_off(LEN), region.as_ptr(), region.share());
    let grant = shared.grant(&desk.as_ref().peer(), .., Rights::WRITE).unwrap();
    let mut scribble = Box::pin(desk.scribble(grant.handle()));
    assert!((&mut scribble).now_or_never().is_none());
    let is_torn = || shared.load(LEN / 4).unwrap() != shared.load(LEN / 4 * 3).unwrap();
    until("the writer is stopped within a copy", || {
        is_torn() && {
            server.stop();
            is_torn() || {
                server.resume();
                false
            }
        }
    })
    .await;
    expect_error(grant.revoke().await, ErrorKind::PeerLost, "retired");
    expect_error(shared.grant(&desk.as_ref().peer(), ..8, Rights::READ), ErrorKind::Revoked, "");
    until("the grant is forgotten", || desk.as_ref().node().stats().grants == 0).await;

    let torn = contents(&shared);
    let moved = shared.into_region().unwrap();
    server.resume();
    desk.introduce().await.unwrap();
    assert!(moved.as_ptr() != place && *moved == torn);
    assert_eq!(neighbour.share().into_region().unwrap().as_ptr(), place.wrapping_add(LEN));
}

#[allow(unsafe_code)]
pub async fn a_forked_child_cannot_reach_or_revoke_memory(rig: &Rig) {
    let (_server, desk) = desk_in_a_process(rig, |node| node).await;
    let (peer, shared, mut local) = (desk.as_ref().peer(), blank(64).share(), blank(64));
    let remote = peer.open(desk.lend(64).await.unwrap());
    let grant = shared.grant(&peer, .., Rights::WRITE).unwrap();
    remote.read(0, &mut local).await.unwrap();

    // SAFETY: the child uses only verbline and the allocator, which glibc keeps usable, and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = remote.fetch_add(0, 1).now_or_never();
        let refused = matches!(refused, Some(Err(error)) if error.kind() == ErrorKind::Forked);
        drop((grant, shared, local, remote));
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(i32::from(!refused)) };
    }
    let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    remote.read(0, &mut local).await.unwrap();
    assert!(*local == pattern(64, 0));
    let scribble = desk.scribble(grant.handle());
    let revoke = async {
        until("the peer has written", || shared.load(0).unwrap() != 0).await;
        grant.revoke().await.unwrap();
    };
    tokio::join!(scribble, revoke).0.unwrap();
}
