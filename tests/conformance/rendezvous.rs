//! Large arguments and results, which their receiver maps or reads.

use futures::{FutureExt, future::try_join_all};
use verbline::Bytes;

use crate::{
    memory_desk::{Ends, filled, one_sided_requests},
    support::{
        PATIENCE, pattern,
        rig::{Medium, Rig, in_lab},
        until,
    },
};

/// From this size an ordinary buffer is read on RDMA.
pub const READ_FROM: usize = 128 << 10;

pub async fn large_byte_strings_are_read_by_their_receiver(rig: &Rig) {
    let ends = Ends::new(rig).await;
    for (len, is_frozen, reads) in
        [(READ_FROM - 1, false, 0), (READ_FROM, false, 1), (16_383, true, 0), (16_384, true, 1)]
    {
        let frozen = filled(len + 1, 1).freeze();
        let bytes = frozen.bytes().slice(1..);
        let bytes = if is_frozen { bytes } else { Bytes::copy_from_slice(&bytes) };
        let before = one_sided_requests(rig);
        ends.desk.keep(bytes.clone()).await.unwrap();
        assert!(ends.clerk.kept.lock().unwrap().pop().unwrap() == bytes);
        ends.clerk.kept.lock().unwrap().push(bytes.clone());
        assert!(ends.desk.give().await.unwrap() == bytes);
        assert_eq!(one_sided_requests(rig), before.map(|before| before + 2 * reads), "{len}");
    }
    ends.until_nothing_is_held().await;
}

pub async fn long_nested_values_are_read_too(rig: &Rig) {
    let (ends, before) = (Ends::new(rig).await, one_sided_requests(rig));
    let rows: Vec<_> = (0..1500).map(|row| (row, format!("{row:100}"))).collect();
    assert!(ends.desk.echo_rows(rows.clone()).await.unwrap() == rows);
    assert_eq!(one_sided_requests(rig), before.map(|before| before + 2));
    ends.until_nothing_is_held().await;
}

pub async fn a_thaw_waits_for_whoever_holds_the_bytes(rig: &Rig) {
    let (ends, frozen) = (Ends::new(rig).await, filled(READ_FROM, 1).freeze());
    let place = frozen.as_ptr();
    ends.desk.keep(frozen.bytes()).await.unwrap();
    let mut thaw = Box::pin(frozen.thaw());
    if rig.medium == Medium::Shm {
        // The receiver has the very pages, and can lend them on.
        ends.desk.introduce().await.unwrap();
        assert!((&mut thaw).now_or_never().is_none() && ends.client.stats().grants == 1);
        assert!(ends.desk.give().await.unwrap() == pattern(READ_FROM, 1));
    }
    let mut region = thaw.await.unwrap();
    assert!(region.as_ptr() == place && *region == pattern(READ_FROM, 1));
    region.fill(0);
    assert!(ends.clerk.kept.lock().unwrap().iter().all(|kept| *kept == pattern(READ_FROM, 1)));
    ends.until_nothing_is_held().await;
}

pub async fn received_bytes_outlive_their_sender(rig: &Rig) {
    let (ends, frozen) = (Ends::new(rig).await, filled(READ_FROM, 1).freeze());
    ends.desk.keep(frozen.bytes()).await.unwrap();
    ends.client.shutdown();
    let mut region = frozen.thaw().await.unwrap();
    assert!(*region == pattern(READ_FROM, 1));
    region.fill(0);
    until("the session has ended", || ends.server.stats().clients == 0).await;
    ends.server.shutdown();
    assert!(ends.clerk.kept.lock().unwrap()[0] == pattern(READ_FROM, 1));
}

pub async fn many_large_calls_some_of_them_dropped_leave_nothing(rig: &Rig) {
    let (ends, count) = (Ends::new(rig).await, if in_lab() { 6 } else { 60 });
    let frozen = filled(READ_FROM + count, 1).freeze();
    let send = async |at: usize| {
        let bytes = frozen.bytes().slice(at..);
        let call = ends.desk.keep(if at.is_multiple_of(2) { bytes } else { bytes.to_vec().into() });
        if at.is_multiple_of(3) { call.now_or_never().unwrap_or(Ok(())) } else { call.await }
    };
    try_join_all((0..count).map(send)).await.unwrap();
    until("all are answered", || ends.client.stats().calls_made == 0).await;
    let kept = std::mem::take(&mut *ends.clerk.kept.lock().unwrap());
    assert!(kept.len() >= count * 2 / 3 && kept.into_iter().all(|kept| frozen.ends_with(&kept)));
    frozen.thaw().await.unwrap();
    ends.until_nothing_is_held().await;
}

pub async fn a_drain_waits_until_a_large_result_is_taken(rig: &Rig) {
    let (ends, frozen) = (Ends::new(rig).await, filled(4 * READ_FROM, 1).freeze());
    ends.clerk.kept.lock().unwrap().push(frozen.bytes());
    let drain = async {
        until("the handler has run", || ends.clerk.kept.lock().unwrap().is_empty()).await;
        ends.server.drain(PATIENCE / 2).await
    };
    let (given, drained) = tokio::join!(ends.desk.give(), drain);
    drained.unwrap();
    frozen.thaw().await.unwrap().fill(0);
    assert!(given.unwrap() == pattern(4 * READ_FROM, 1));
}

pub async fn large_calls_survive_killed_queue_pairs(rig: &Rig) {
    let ends = Ends::new(rig).await;
    for round in 0..if in_lab() { 2 } else { 12 } {
        let bytes = Bytes::from(pattern(READ_FROM + round, round as u64));
        let calls = async {
            ends.desk.keep(bytes.clone()).await.unwrap();
            ends.desk.give().await.unwrap()
        };
        let strike = async {
            for _ in 0..round * round {
                tokio::task::yield_now().await;
            }
            ends.desk.as_ref().break_link();
        };
        assert!(tokio::join!(calls, strike).0 == bytes);
        assert!(ends.clerk.kept.lock().unwrap().is_empty());
    }
    ends.until_nothing_is_held().await;
}
