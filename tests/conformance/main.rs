//! What every transport must do, under every driver.

mod admission;
mod balancer;
mod blobs;
mod bytes;
mod calls;
mod classes;
mod context;
mod faults;
mod keys;
mod limits;
mod macro_errors;
mod memory;
mod memory_desk;
mod memory_faults;
mod memory_model;
mod metrics;
mod notifications;
mod rendezvous;
mod shutdown;
mod stream_endings;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod tcp;
mod tower;
mod upgrades;

use libtest_mimic::{Arguments, Trial};
use support::rig::{Drive, Medium, Rig, in_lab};

const ALL: &[Medium] = &[Medium::Shm, Medium::Tcp, Medium::Model, Medium::SoftRoce];
/// The model lives in one process.
const BETWEEN_PROCESSES: &[Medium] = &[Medium::Shm, Medium::Tcp, Medium::SoftRoce];
/// Other links end their session when they fail.
const RESUMABLE: &[Medium] = &[Medium::Model, Medium::SoftRoce];
/// On RDMA, credits stop a client that reads nothing from sending much.
const SHARED_MEMORY: &[Medium] = &[Medium::Shm];
const TCP: &[Medium] = &[Medium::Tcp];
const MODEL: &[Medium] = &[Medium::Model];

const EVERY_DRIVER: &[Drive] = &[Drive::OneThread, Drive::Workers, Drive::Pinned];
/// For cases that block a driver, which must not be on the test's own thread.
const OTHER_THREADS: &[Drive] = &[Drive::Workers, Drive::Pinned];
/// For slow cases in which the driver plays no part.
const ONE_DRIVER: &[Drive] = &[Drive::Workers];
/// For cases that move the drivers a turn at a time.
const OWN_THREAD: &[Drive] = &[Drive::OneThread];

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
    memory_faults::serve_if_asked();
    support::process::serve_if_asked();
    let mut trials: Vec<Trial> = trials! {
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
            streams::two_streams_hold_a_dialogue,
            stream_endings::dropping_either_end_stops_the_other,
            context::nested_calls_inherit_the_deadline_and_the_trace,
            context::no_handler_sees_the_context_of_another,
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
            streams::items_keep_their_order_and_content,
            streams::an_unread_stream_holds_back_only_its_own_source,
            streams::a_typed_error_comes_in_place_of_a_stream,
            streams::a_received_stream_can_be_sent_on,
            streams::many_streams_share_a_link_with_large_messages,
            stream_endings::a_failing_source_or_handler_ends_with_an_error,
            stream_endings::an_item_over_either_limit_ends_with_an_error,
            stream_endings::a_peer_that_leaves_ends_its_streams_with_an_error,
            stream_endings::the_usual_timeout_covers_only_the_servers_turns,
            notifications::notifications_of_any_size_run_in_order,
            notifications::a_sender_waits_only_for_the_window,
            notifications::notifications_outlive_their_sender,
            notifications::a_drain_delivers_a_burst_of_notifications,
            notifications::a_waiting_notification_keeps_its_context,
            notifications::a_failed_notification_is_logged,
            context::a_handler_sees_the_callers_timeout,
            context::an_expired_deadline_sends_nothing,
            context::cancellation_passes_down_a_chain,
            context::metadata_arrives_up_to_its_limit,
            shutdown::an_overloaded_server_refuses_calls_and_reports_its_health,
            shutdown::a_drain_under_load_leaves_no_call_in_doubt,
            shutdown::a_drain_waits_for_calls_streams_and_notifications,
            shutdown::a_drain_cuts_off_what_outlasts_its_limit,
            shutdown::a_drain_waits_for_the_nodes_own_calls_and_not_its_streams,
            upgrades::methods_may_be_added_removed_and_reordered,
            upgrades::a_changed_type_or_kind_is_refused_by_name,
            upgrades::two_versions_are_served_under_one_name,
            upgrades::an_underivable_type_needs_a_tag,
            blobs::a_call_may_have_more_byte_strings_than_travel_apart,
            blobs::byte_strings_reach_their_fields_whatever_the_other_ends_types,
            keys::a_handler_learns_which_key_its_caller_proved,
            keys::keys_rotate_without_a_failed_call,
            keys::expelling_a_key_ends_only_its_connections,
            keys::keys_and_metadata_stay_out_of_logs_and_debug_output,
            classes::each_class_has_a_link_and_a_service_level,
            classes::urgent_and_bulk_traffic_do_not_starve_each_other,
            metrics::calls_bytes_and_reconnects_count_under_their_transport,
            admission::keys_must_match,
            admission::a_foreign_protocol_is_turned_away,
            admission::half_open_links_are_bounded,
            admission::nobody_listening_is_reported,
            faults::a_client_that_sends_garbage_harms_no_other,
            faults::a_server_that_sends_garbage_fails_its_calls,
            faults::a_silent_client_is_forgotten;
        ALL EVERY_DRIVER:
            balancer::a_rolling_restart_fails_no_call_and_repeats_none,
            bytes::streams_echo_side_by_side,
            bytes::shutting_down_ends_the_listener_and_fails_the_streams;
        ALL ONE_DRIVER:
            tower::every_kind_of_call_passes_through_middleware,
            tower::a_refusal_does_not_hide_an_attempt_that_may_have_run,
            balancer::a_repeated_call_still_says_that_it_may_have_run,
            balancer::calls_go_to_the_less_busy_server_and_a_removed_one_finishes,
            balancer::servers_that_cannot_take_a_call_are_skipped,
            bytes::what_was_written_before_a_drop_arrives,
            bytes::a_half_closed_stream_outlasts_every_timeout,
            bytes::a_name_has_one_listener_with_a_bounded_backlog;
        SHARED_MEMORY EVERY_DRIVER:
            tower::a_server_sheds_load_and_times_out,
            tower::the_deadline_covers_a_wait_in_middleware,
            balancer::with_no_server_a_call_waits_until_its_deadline;
        SHARED_MEMORY ONE_DRIVER:
            tower::a_spawned_handler_keeps_its_context,
            balancer::a_host_name_gives_a_server_for_each_address;
        BETWEEN_PROCESSES ONE_DRIVER:
            balancer::only_an_idempotent_call_follows_a_killed_server;
        ALL EVERY_DRIVER:
            memory::either_end_reads_writes_and_adds;
        ALL ONE_DRIVER:
            memory::transfers_of_sizes_around_every_threshold,
            memory::batches_scatter_and_gather,
            memory::many_operations_cross_in_both_directions,
            memory::adopted_and_split_regions_keep_to_their_bytes,
            memory::atomics_add_up_over_mixed_transports,
            memory::bad_operations_get_typed_errors_and_harm_nothing,
            memory::revoked_stale_and_foreign_handles_are_refused,
            memory_faults::nothing_gets_past_a_revocation,
            memory_faults::dropped_and_forgotten_reads_leave_the_region_alone,
            rendezvous::large_byte_strings_are_read_by_their_receiver,
            rendezvous::long_nested_values_are_read_too,
            rendezvous::a_thaw_waits_for_whoever_holds_the_bytes,
            rendezvous::received_bytes_outlive_their_sender,
            rendezvous::many_large_calls_some_of_them_dropped_leave_nothing,
            rendezvous::a_drain_waits_until_a_large_result_is_taken;
        TCP ONE_DRIVER:
            memory::unread_notifications_are_bounded;
        RESUMABLE ONE_DRIVER:
            memory_faults::operations_survive_killed_queue_pairs,
            memory_faults::an_adapters_atomic_is_never_repeated,
            rendezvous::large_calls_survive_killed_queue_pairs;
        BETWEEN_PROCESSES ONE_DRIVER:
            memory_faults::a_stopped_owner_is_needed_only_by_emulation,
            memory_faults::a_killed_peer_frees_its_grants,
            memory_faults::a_forked_child_cannot_reach_or_revoke_memory;
        SHARED_MEMORY ONE_DRIVER:
            memory_faults::a_writer_lost_in_mid_copy_retires_its_range;
        MODEL OWN_THREAD:
            memory_model::no_interrupted_read_or_write_touches_reused_memory,
            memory_model::no_transfer_outlasts_a_revocation_at_any_point,
            memory_model::no_interrupted_call_delivers_reused_memory,
            memory_model::a_node_may_shut_down_with_work_posted,
            memory_model::an_atomic_on_a_lost_link_has_an_unknown_outcome,
            memory_model::whatever_an_adapter_lacks_is_made_up_for,
            memory_model::regions_let_go_of_a_removed_device;
        ALL OTHER_THREADS:
            calls::a_task_may_block_on_its_calls,
            faults::a_long_handler_is_not_taken_for_dead;
        SHARED_MEMORY ONE_DRIVER:
            limits::cancelling_does_not_reopen_the_window_of_a_client_that_reads_nothing;
        TCP ONE_DRIVER:
            tcp::either_end_can_require_encryption,
            tcp::a_flipped_bit_ends_an_encrypted_link,
            tcp::bad_input_on_our_port_is_refused_at_once;
        RESUMABLE ONE_DRIVER:
            streams::killing_the_queue_pair_loses_no_item,
            classes::a_session_resumes_in_its_class;
        RESUMABLE EVERY_DRIVER:
            faults::killing_the_queue_pair_loses_and_repeats_nothing;
        BETWEEN_PROCESSES ONE_DRIVER:
            stream_endings::a_killed_server_ends_its_streams_with_an_error,
            faults::a_killed_server_fails_its_calls_and_frees_its_address,
            faults::a_stopped_server_fails_its_calls_and_harms_no_other,
            faults::a_forked_child_cannot_disturb_its_parent;
    };
    if !in_lab() {
        trials.extend(macro_errors::trials());
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
