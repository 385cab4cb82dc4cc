//! The binary against real MinIO, Slurm, Open MPI and Kubernetes. `tests/cluster/run` starts them, and runs these
//! tests one at a time in their network namespace.

mod bucket;
mod kubernetes;
#[allow(dead_code)]
#[path = "../cli/lab.rs"]
mod lab;
mod mpi;
mod partition;
mod proxy;
mod slurm;
mod store_faults;

use lab::Lab;

/// A run's name that a shell, YAML or Kubernetes would each take for something else.
const AWKWARD: &str = r#"it's "my" $HOME $(MASTER_PORT) $$ `id` #1: a; b"#;

fn variable(name: &str) -> String {
    std::env::var(name).expect("start these tests with tests/cluster/run")
}

/// A place in the test bed's bucket that no other test uses.
fn s3(name: &str) -> String {
    let test = std::thread::current().name().unwrap().replace("::", "-");
    format!("s3://{}/{test}-{}/{name}", variable("TESTBED_S3_BUCKET"), std::process::id())
}

/// The same episodes as the lab's `data`.
fn synth(lab: &Lab) -> String {
    lab.ok(&format!("data synth --out {} --episodes 3 --stride 4", s3("data")));
    s3("data")
}

#[track_caller]
fn testbed(lab: &Lab, script: &str, arguments: &[&str]) {
    let script = format!("{}/tests/cluster/testbed/{script}", env!("CARGO_MANIFEST_DIR"));
    lab.spawn(std::process::Command::new(script).args(arguments)).finish().exited(0);
}

/// For conditions that take a program to check.
#[track_caller]
fn poll(what: &str, mut holds: impl FnMut() -> bool) {
    lab::wait_until(what, || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        holds()
    });
}
