//! The example on each transport. The addresses of Soft-RoCE exist only in the lab's guest.

use std::{
    env,
    process::{self, Command},
};

use libtest_mimic::{Arguments, Trial};

fn main() {
    let trials = if env::var_os("VERBLINE_LAB").is_some() {
        vec![over("rdma", "10.77.0.1:0 --source=10.77.0.2")]
    } else {
        vec![over("shm", &format!("grpc-test-{}", process::id())), over("tcp", "127.0.0.1:0")]
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn over(transport: &'static str, rest: &str) -> Trial {
    let arguments = format!("{transport}://{rest}");
    Trial::test(format!("tonic_runs_over_{transport}"), move || {
        let mut example = Command::new(env!("CARGO_BIN_EXE_verbline-grpc"));
        let output = example.args(arguments.split(' ')).output()?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(String::from_utf8(output.stdout)?, format!("gRPC works over {transport}\n"));
        Ok(())
    })
}
