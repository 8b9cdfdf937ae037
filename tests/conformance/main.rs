//! What every transport must do, under every driver.

mod admission;
mod bytes;
mod calls;
mod faults;
mod limits;
#[path = "../support/mod.rs"]
mod support;

use libtest_mimic::{Arguments, Trial};
use support::rig::{Drive, Medium, Rig, in_lab};

const ALL: &[Medium] = &[Medium::Shm, Medium::Tcp, Medium::Model, Medium::SoftRoce];
/// The model lives in one process.
const BETWEEN_PROCESSES: &[Medium] = &[Medium::Shm, Medium::Tcp, Medium::SoftRoce];
/// Other links end their session when they fail.
const RESUMABLE: &[Medium] = &[Medium::Model, Medium::SoftRoce];
/// On RDMA, credits stop a client that reads nothing from sending much.
const SHARED_MEMORY: &[Medium] = &[Medium::Shm];

const EVERY_DRIVER: &[Drive] = &[Drive::OneThread, Drive::Workers, Drive::Pinned];
/// For cases that block a driver, which must not be on the test's own thread.
const OTHER_THREADS: &[Drive] = &[Drive::Workers, Drive::Pinned];
/// For slow cases in which the driver plays no part.
const ONE_DRIVER: &[Drive] = &[Drive::Workers];

macro_rules! trials {
    ($($media:ident $drives:ident: $($module:ident::$case:ident),+;)+) => {{
        let mut trials = Vec::new();
        $(for (medium, drive) in combinations($media, $drives) {
            $(trials.push(Rig::trial(stringify!($case), medium, drive, async |rig: &mut Rig| {
                $module::$case(rig).await
            }));)+
        })+
        trials
    }};
}

fn combinations(media: &[Medium], drives: &[Drive]) -> Vec<(Medium, Drive)> {
    let all = media.iter().flat_map(|&medium| drives.iter().map(move |&drive| (medium, drive)));
    // The guest is slow, and is there for its devices and kernels.
    let needs_guest = |&(medium, drive): &(Medium, Drive)| {
        medium == Medium::SoftRoce || (medium, drive) == (Medium::Shm, Drive::Workers)
    };
    all.filter(|combination| !in_lab() || needs_guest(combination)).collect()
}

fn main() {
    support::process::serve_if_asked();
    let trials: Vec<Trial> = trials! {
        ALL EVERY_DRIVER:
            calls::sizes_around_every_threshold,
            calls::application_errors_are_typed,
            calls::replies_come_in_any_order,
            calls::tasks_and_threads_share_a_connection,
            calls::handlers_make_calls_of_their_own,
            calls::handlers_use_tokio,
            calls::a_panic_fails_only_its_call,
            calls::a_timeout_fails_the_call_and_drops_the_handler,
            calls::dropping_a_call_drops_the_handler,
            calls::busy_polling_and_sleeping_nodes_talk,
            limits::calls_beyond_the_window_wait,
            faults::shutting_down_fails_the_calls_at_both_ends,
            faults::a_client_follows_a_restarted_server;
        ALL ONE_DRIVER:
            calls::sixty_four_mebibytes,
            calls::methods_are_found_by_name,
            calls::a_small_call_passes_a_large_one,
            calls::connections_spread_over_cores,
            limits::oversized_messages_are_refused,
            limits::large_requests_beyond_the_window_wait,
            limits::a_client_that_reads_nothing_cannot_fill_the_server,
            limits::deep_nesting_is_refused,
            admission::keys_must_match,
            admission::a_foreign_protocol_is_turned_away,
            admission::half_open_links_are_bounded,
            admission::nobody_listening_is_reported,
            faults::a_client_that_sends_garbage_harms_no_other,
            faults::a_server_that_sends_garbage_fails_its_calls,
            faults::a_silent_client_is_forgotten;
        ALL EVERY_DRIVER:
            bytes::streams_echo_side_by_side,
            bytes::shutting_down_ends_the_listener_and_fails_the_streams;
        ALL ONE_DRIVER:
            bytes::what_was_written_before_a_drop_arrives,
            bytes::a_half_closed_stream_outlasts_every_timeout,
            bytes::a_name_has_one_listener_with_a_bounded_backlog;
        ALL OTHER_THREADS:
            calls::a_task_may_block_on_its_calls,
            faults::a_long_handler_is_not_taken_for_dead;
        SHARED_MEMORY ONE_DRIVER:
            limits::cancelling_does_not_reopen_the_window_of_a_client_that_reads_nothing;
        RESUMABLE EVERY_DRIVER:
            faults::killing_the_queue_pair_loses_and_repeats_nothing;
        BETWEEN_PROCESSES ONE_DRIVER:
            faults::a_killed_server_fails_its_calls_and_frees_its_address,
            faults::a_stopped_server_fails_its_calls_and_harms_no_other,
            faults::a_forked_child_cannot_disturb_its_parent;
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
