//! Tests that make namespaces, change user or break devices. Without root they show as ignored.

mod choice;
mod isolation;
mod rail_faults;
#[path = "../support/mod.rs"]
mod support;
mod system;
mod tcp;

use libtest_mimic::Arguments;
use support::rig::{Drive, Medium, Rig, in_lab};

macro_rules! trials {
    ($($($medium:ident)|+: $($module:ident::$case:ident),+;)+) => {{
        let mut trials = Vec::new();
        // The guest is there for its devices, and the other cases have run on the host.
        $(for medium in [$(Medium::$medium),+] {
            if !in_lab() || medium == Medium::SoftRoce {
                $(let (name, case) = (stringify!($case), $module::$case);
                trials.push(Rig::trial_after(system::prepare, name, medium, Drive::Workers, case));)+
            }
        })+
        trials
    }};
}

fn main() {
    support::process::serve_if_asked();
    let mut trials = trials! {
        Shm:
            isolation::a_container_with_a_tiny_dev_shm_works_and_stays_clean,
            isolation::another_user_is_reached_only_over_tcp;
        Tcp:
            tcp::traffic_that_leaves_the_host_is_encrypted,
            tcp::both_ends_mark_a_class_with_its_tos,
            tcp::a_wildcard_serves_another_host_in_both_families,
            tcp::a_name_is_resolved_afresh_for_each_session;
        Model | SoftRoce:
            choice::a_plain_address_takes_the_fastest_transport_and_says_why,
            choice::a_management_address_leads_to_the_rdma_subnet,
            choice::a_server_may_advertise_other_addresses,
            choice::a_stranger_at_an_advertised_address_gets_no_call,
            choice::a_path_that_drops_long_packets_fails_the_probe,
            choice::requiring_encryption_rules_out_rdma;
        SoftRoce:
            rail_faults::connections_are_rc_queue_pairs_on_one_srq,
            rail_faults::packet_loss_is_invisible,
            rail_faults::a_blackout_that_kills_the_queue_pair_is_invisible,
            rail_faults::a_lasting_blackout_fails_the_calls_and_heals,
            rail_faults::deleting_a_device_fails_only_its_calls;
    };
    if !in_lab() && !system::can_isolate() {
        trials = trials.into_iter().map(|trial| trial.with_ignored_flag(true)).collect();
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
