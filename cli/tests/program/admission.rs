//! Keys, and who gets in.

use std::{fs, os::unix::fs::PermissionsExt};

use verbline::ClusterKey;

use crate::rig::{Running, assert_fails, output, report, unique_address, verbline};

#[test]
fn keygen_writes_a_private_key_and_never_replaces_one() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("key");
    assert_eq!(output(verbline("keygen").arg(&file)), "");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    let key = ClusterKey::load(&file).unwrap();
    assert_fails(verbline("keygen").arg(&file), "exists");
    assert_eq!(ClusterKey::load(&file).unwrap(), key);
}

#[test]
fn a_server_with_a_key_admits_only_that_key() {
    let folder = tempfile::tempdir().unwrap();
    let in_folder = |arguments: &str| {
        let mut command = verbline(arguments);
        command.current_dir(&folder);
        command
    };
    output(&mut in_folder("keygen right"));
    output(&mut in_folder("keygen wrong"));
    let address = unique_address();
    let _server =
        Running::server(&mut in_folder(&format!("serve --key-file right --listen {address}")));

    let bench = |flags| in_folder(&format!("bench rpc --calls 1 --connect {address} {flags}"));
    assert_fails(&mut bench("--key-file wrong"), "key");
    assert_fails(&mut bench(""), "key");
    assert_fails(&mut bench("--key-file absent"), "cannot read key file absent");
    assert_eq!(report(&mut bench("--key-file right"))["ops"], 1);
    assert_eq!(report(&mut in_folder("bench rpc --calls 1 --key-file right"))["ops"], 1);
}

/// Every RDMA address counts as beyond loopback, so this needs none that another host could reach.
#[test]
fn listening_where_other_hosts_could_call_needs_a_key() {
    assert_fails(&mut verbline("serve --listen rdma://127.0.0.1:0"), "verbline keygen");
}
