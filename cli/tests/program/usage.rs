//! Mistakes on the command line.

use std::fs;

use crate::rig::{Running, assert_fails, output, unique_address, verbline};

#[test]
fn a_bad_flag_is_named_with_its_fix() {
    for (arguments, expected) in [
        ("bench rpc --size 257M", "0 to 256 MiB"),
        ("bench rpc --reply-size lots", "--reply-size"),
        ("bench rpc --in-flight 0", "--in-flight"),
        ("bench rpc --size 256M --in-flight 128", "lower --in-flight"),
        ("bench rpc --duration 0", "above 0"),
        ("bench rpc --duration nan", "above 0"),
        ("bench rpc --calls 0", "--calls"),
        ("bench rpc --calls 1 --duration 1", "cannot be used with"),
        ("bench rpc --transport rdma", "--listen IP:PORT"),
        ("bench rpc --transport rdma --connect shm://a", "contradicts"),
        ("bench rpc --transport shm --listen rdma://127.0.0.1:1", "contradicts"),
        ("bench rpc --transport shm --connect portless", "host:port"),
        ("bench rpc --connect shm://a --listen shm://a", "cannot be used with"),
        ("bench rpc --cores 99999,99999", "core 99999 is not available"),
        ("bench rpc --workers 0", "--workers"),
        ("bench rpc --workers 2 --runtime pinned", "cannot be used with"),
        ("bench rpc --payload orders --reply-size 1", "leave out --reply-size"),
        ("serve --listen shm://a --encrypt", "needs a key"),
        ("serve", "--listen"),
        ("serve --listen ftp://a", "shm://name"),
        ("serve --listen shm://a --runtime tokio --cores 99999", "core 99999 is not available"),
    ] {
        assert_fails(&mut verbline(arguments), expected);
    }
}

#[test]
fn both_ends_share_a_file_which_variables_and_flags_override() {
    let (folder, address) = (tempfile::tempdir().unwrap(), unique_address());
    let config = folder.path().join("node.toml");
    let settings = format!("listen = '{address}'\nkey_file = 'key'\nmax_message_size = '1KiB'");
    fs::write(&config, settings).unwrap();
    output(verbline("keygen").arg(folder.path().join("key")));
    let configured = |arguments: &str| {
        let mut command = verbline(arguments);
        command.arg("--config").arg(&config);
        command
    };
    let (_server, addresses) = Running::server(&mut configured("serve"));
    assert_eq!(addresses, [&*address]);
    let call = format!("bench rpc --calls 1 --connect {address}");
    output(&mut configured(&call));
    assert_fails(&mut verbline(&call), "key");

    // Its own server listens elsewhere, and is too small for this without the variable.
    let mut large = configured("bench rpc --calls 1 --size 2K");
    assert!(!large.output().unwrap().status.success());
    output(large.env("VERBLINE_MAX_MESSAGE_SIZE", "1MiB"));
    assert_fails(large.env("VERBLINE_IDEL", "1ms"), "the nearest is VERBLINE_IDLE");
}

#[test]
fn an_absent_server_is_named() {
    let address = unique_address();
    let expected = format!("cannot connect to {address}");
    assert_fails(&mut verbline(&format!("bench rpc --connect {address}")), &expected);
}

#[test]
fn the_cause_is_shown_when_the_second_process_cannot_listen() {
    let address = unique_address();
    let _occupant = Running::server(&mut verbline(&format!("serve --listen {address}")));
    let expected = format!("cannot listen on {address}");
    assert_fails(&mut verbline(&format!("bench rpc --listen {address}")), &expected);
}
