//! Reads, writes and atomics on a peer's memory.

use std::slice;

use futures::future::{join_all, try_join_all};
use verbline::{Atomics, ErrorKind, Region, RemoteMemory, Rights, Span};

use crate::{
    memory_desk::{Ends, blank, contents, every_right, filled, one_sided_requests},
    support::{
        expect_error, pattern,
        rig::{Medium, Rig, Side, in_lab},
    },
};

pub async fn either_end_reads_writes_and_adds(rig: &Rig) {
    let mut ends = Ends::new(rig).await;
    for _ in 0..2 {
        let shared = filled(4096, 0).share();
        let (mut grant, remote) = ends.grant(&shared, 1024..3072, every_right()).await;
        let (mut expected, mut local) = (pattern(4096, 0), blank(100));
        let before = one_sided_requests(rig);
        remote.read(7, &mut local).await.unwrap();
        assert_eq!(*local, expected[1031..1131]);

        remote.write(1948, &mut local).await.unwrap();
        expected[2972..3072].copy_from_slice(&local);
        assert!(contents(&shared) == expected);
        assert_eq!(one_sided_requests(rig), before.map(|before| before + 2));

        remote.write_and_notify(0, &mut Region::from(vec![0; 8]), 42).await.unwrap();
        remote.write_and_notify(0, &mut Region::default(), 43).await.unwrap();
        assert_eq!([grant.notified().await.unwrap(), grant.notified().await.unwrap()], [42, 43]);
        assert_eq!(remote.fetch_add(0, 5).await.unwrap(), 0);
        assert_eq!(remote.compare_swap(0, 4, 9).await.unwrap(), 5);
        assert_eq!(remote.compare_swap(0, 5, u64::MAX).await.unwrap(), 5);
        assert_eq!(shared.fetch_add(1024, 2).unwrap(), u64::MAX);
        assert_eq!(shared.load(1024).unwrap(), 1);

        let shared = shared.into_region().unwrap_err();
        grant.revoke().await.unwrap();
        assert_eq!(shared.into_region().unwrap()[1032..], expected[1032..]);
        ends.swap();
    }
    ends.until_nothing_is_held().await;
    assert_eq!(ends.client.stats().links_replaced, 0);
}

/// Writes `len` new bytes at offset 3, and reads them back.
pub async fn round_trip(remote: &RemoteMemory, len: usize) -> Region {
    let (mut written, mut read) = (filled(len, len as u64), blank(len));
    remote.write(3, &mut written).await.unwrap();
    remote.read(3, &mut read).await.unwrap();
    assert!(*read == *written, "{len} bytes");
    read
}

pub async fn transfers_of_sizes_around_every_threshold(rig: &Rig) {
    // Inline sends, MTUs, packets, the transport's requests, and emulation's parts and their sum.
    let all = [1, 220, 1024, 4096, 8 << 10, 64 << 10, 256 << 10, 768 << 10, 1 << 20, 8 << 20];
    let thresholds = &all[..if in_lab() { 7 } else { all.len() }];
    let ends = Ends::new(rig).await;
    let (shared, _grant, remote) = ends.share(thresholds.last().unwrap() + 8).await;
    let mut expected = contents(&shared);
    for len in thresholds.iter().flat_map(|at| [at - 1, *at, at + 1]) {
        expected[3..][..len].copy_from_slice(&round_trip(&remote, len).await);
        assert!(contents(&shared) == expected, "{len} bytes");
    }
}

pub async fn batches_scatter_and_gather(rig: &Rig) {
    let (count, stride) = if in_lab() { (300, 64) } else { (4096, 512) };
    let ends = Ends::new(rig).await;
    let (shared, _grant, remote) = ends.share(count * stride).await;
    let mut dice = fastrand::Rng::with_seed(1);
    let mut places: Vec<_> = (0..count).map(|at| at * stride).collect();
    dice.shuffle(&mut places);
    let span = |(at, &place)| Span {
        local: at * stride,
        remote: place as u64,
        len: dice.usize(..=stride),
    };
    let spans: Vec<_> = places.iter().enumerate().map(span).collect();

    let (mut local, mut theirs) = (filled(count * stride, 1), contents(&shared));
    let mut ours = local.to_vec();
    remote.read_batch(&spans, &mut local).await.unwrap();
    for &Span { local, remote, len } in &spans {
        ours[local..][..len].copy_from_slice(&theirs[remote as usize..][..len]);
    }
    assert!(*local == ours);

    let mut local = filled(count * stride, 2);
    remote.write_batch(&spans, &mut local).await.unwrap();
    for span in &spans {
        theirs[span.remote as usize..][..span.len]
            .copy_from_slice(&local[span.local..][..span.len]);
    }
    let at_the_ends = Span { local: local.len(), remote: remote.len(), len: 0 };
    for empty in [&[], slice::from_ref(&at_the_ends)] {
        remote.read_batch(empty, &mut local).await.unwrap();
        remote.write_batch(empty, &mut local).await.unwrap();
    }
    assert!(contents(&shared) == theirs && *local == pattern(local.len(), 2));
}

pub async fn many_operations_cross_in_both_directions(rig: &Rig) {
    // More than one end may have unanswered where they are emulated.
    let (count, len) = if in_lab() { (40, 1000) } else { (600, 20_000) };
    let mut ends = Ends::new(rig).await;
    let one = ends.share(count * len).await;
    ends.swap();
    let other = ends.share(count * len).await;
    let (mut pieces, expected) = (blank(2 * count * len), pattern(count * len, 0));
    let invert = (0..2 * count).map(|at| {
        let mut piece = pieces.split_off(pieces.len() - len);
        let (remote, offset) = ([&one.2, &other.2][at % 2], (at / 2 * len) as u64);
        async move {
            remote.read(offset, &mut piece).await?;
            piece.iter_mut().for_each(|byte| *byte = !*byte);
            remote.write(offset, &mut piece).await
        }
    });
    try_join_all(invert).await.unwrap();
    let expected: Vec<_> = expected.into_iter().map(|byte| !byte).collect();
    assert!(contents(&one.0) == expected && contents(&other.0) == expected);
}

pub async fn adopted_and_split_regions_keep_to_their_bytes(rig: &Rig) {
    let ends = Ends::new(rig).await;
    for make in [|| Region::from(pattern(30_000, 0)), || filled(30_000, 0)] {
        let [[before, middle, after], [left, mut local, right]] =
            [make(), make()].map(|mut all| {
                let (after, middle) = (all.split_off(20_001), all.split_off(10_001));
                [all, middle, after]
            });
        let (shared, expected) = (middle.share(), pattern(30_000, 0));
        let (grant, remote) = ends.grant(&shared, .., Rights::READ | Rights::WRITE).await;
        local.fill(0);
        remote.read(0, &mut local).await.unwrap();
        assert!([&left[..], &local, &right].concat() == expected);
        local.fill(7);
        remote.write(0, &mut local).await.unwrap();
        grant.revoke().await.unwrap();
        assert!(*shared.into_region().unwrap() == [7; 10_000]);
        assert!(*before == expected[..10_001] && *after == expected[20_001..]);
    }
}

pub async fn atomics_add_up_over_mixed_transports(rig: &Rig) {
    let adds: u64 = if in_lab() { 10 } else { 200 };
    let first = Ends::new(rig).await;
    let mut all = vec![first.beside(first.client.clone(), &first.address).await];
    for medium in [Medium::Shm, Medium::Tcp] {
        let address = first.server.listen(Rig::new(medium, rig.drive).new_address()).await.unwrap();
        all.push(first.beside(rig.node(Side::Client, |node| node).await, &address).await);
    }
    all.push(first);
    for atomics in [Atomics::Owner, Atomics::Adapter] {
        let (shared, before) = (blank(16).share_with(atomics), one_sided_requests(rig));
        let grants = join_all(all.iter().map(|ends| ends.grant(&shared, .., Rights::ATOMIC))).await;
        let add = async |remote: &RemoteMemory| {
            let mut seen = Vec::new();
            for _ in 0..adds {
                seen.push(remote.fetch_add(8, 1).await.unwrap());
            }
            seen
        };
        let owner = shared.clone();
        let own = move || (0..adds).map(|_| owner.fetch_add(8, 1).unwrap()).collect();
        let (mut seen, own) = tokio::join!(
            join_all(grants.iter().chain(&grants).map(|(_, remote)| add(remote))),
            tokio::task::spawn_blocking(own),
        );
        seen.push(own.unwrap());
        let mut seen = seen.concat();
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..9 * adds), "{atomics:?}");
        if let Some((before, after)) = before.zip(one_sided_requests(rig)) {
            assert_eq!(after - before >= 9 * adds, atomics == Atomics::Adapter);
        }
        assert_eq!([shared.load(0).unwrap(), shared.load(8).unwrap()], [0, 9 * adds]);
    }
}

pub async fn unread_notifications_are_bounded(rig: &Rig) {
    let ends = Ends::new(rig).await;
    let (_shared, mut grant, remote) = ends.share(8).await;
    let notify = async |value| remote.write_and_notify(0, &mut Region::default(), value).await;
    try_join_all((0..4096).map(notify)).await.unwrap();
    assert!(expect_error(notify(0).await, ErrorKind::Overloaded, "unread").may_have_run());
    let mut sum = 0;
    for _ in 0..4096 {
        sum += grant.notified().await.unwrap();
    }
    assert_eq!(sum, 4095 * 4096 / 2);
    notify(7).await.unwrap();
    ends.client.shutdown();
    assert_eq!(grant.notified().await.unwrap(), 7);
    expect_error(grant.notified().await, ErrorKind::Revoked, "session");
}

pub async fn bad_operations_get_typed_errors_and_harm_nothing(rig: &Rig) {
    let ends = Ends::new(rig).await;
    let (shared, mut local) = (filled(256, 0).share(), blank(16));
    let (_all, all) = ends.grant(&shared, 64..128, every_right()).await;
    let (_reads, reads) = ends.grant(&shared, .., Rights::READ).await;
    let (_writes, writes) = ends.grant(&shared, .., Rights::WRITE).await;
    let refused = |result: Result<(), _>, kind, text| {
        assert!(!expect_error(result, kind, text).may_have_run());
    };
    for offset in [49, 64, u64::MAX] {
        refused(all.read(offset, &mut local).await, ErrorKind::OutOfBounds, "grant of 64");
        refused(all.write(offset, &mut local).await, ErrorKind::OutOfBounds, "grant of 64");
    }
    let spans = [0, 9].map(|local| Span { local, remote: 0, len: 8 });
    refused(all.write_batch(&spans, &mut local).await, ErrorKind::OutOfBounds, "local region");
    refused(all.fetch_add(64, 1).await.map(drop), ErrorKind::OutOfBounds, "grant of 64");
    refused(all.fetch_add(4, 1).await.map(drop), ErrorKind::Misaligned, "multiple of 8");
    refused(reads.write(0, &mut local).await, ErrorKind::NotPermitted, "not writes");
    refused(reads.fetch_add(0, 1).await.map(drop), ErrorKind::NotPermitted, "not atomics");
    refused(writes.read(0, &mut local).await, ErrorKind::NotPermitted, "not reads");

    let grant = |range, rights| shared.grant(&ends.user, range, rights).map(drop);
    refused(grant(0..257, Rights::READ), ErrorKind::OutOfBounds, "region of 256");
    refused(grant(4..64, Rights::ATOMIC), ErrorKind::Misaligned, "multiple of 8");
    refused(shared.write(250, &[0; 7]), ErrorKind::OutOfBounds, "region of 256");
    refused(shared.load(1).map(drop), ErrorKind::Misaligned, "multiple of 8");

    assert!(contents(&shared) == pattern(256, 0) && *local == [0; 16]);
    all.read(48, &mut local).await.unwrap();
    assert_eq!(*local, pattern(256, 0)[112..128]);
    assert_eq!(ends.client.stats().links_replaced, 0);
}

pub async fn revoked_stale_and_foreign_handles_are_refused(rig: &Rig) {
    let is_refused = async |remote: &RemoteMemory| {
        let mut local = blank(8);
        expect_error(remote.read(0, &mut local).await, ErrorKind::Revoked, "revoked");
        expect_error(remote.write(0, &mut local).await, ErrorKind::Revoked, "revoked");
        expect_error(remote.fetch_add(0, 1).await, ErrorKind::Revoked, "revoked");
    };
    let ends = Ends::new(rig).await;
    let (shared, grant, revoked) = ends.share(64).await;
    grant.revoke().await.unwrap();
    is_refused(&revoked).await;
    // It takes the place of the first.
    let (grant, remote) = ends.grant(&shared, .., every_right()).await;
    is_refused(&revoked).await;

    let other = ends.beside(ends.client.clone(), &ends.address).await;
    let _theirs = other.share(64).await;
    is_refused(&other.owner.open(grant.handle())).await;
    is_refused(&ends.user.open(grant.handle())).await;
    remote.read(0, &mut blank(8)).await.unwrap();

    ends.server.shutdown();
    assert!(ends.desk.introduce().await.is_err());
    expect_error(remote.read(0, &mut blank(8)).await, ErrorKind::PeerLost, "session has ended");
    let nodes = (rig.node(Side::Server, |node| node).await, ends.client.clone());
    let _restarted = Ends::between(nodes, &ends.address).await;
    let fresh = ends.owner.open(ends.desk.lend(64).await.unwrap());
    is_refused(&remote).await;
    fresh.read(0, &mut blank(8)).await.unwrap();
    assert!(contents(&shared) == pattern(64, 0));
}
