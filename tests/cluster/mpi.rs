//! Jobs that Open MPI starts or joins. The binary must have the feature `mpi`.

use std::process::Command;

use rustix::process::{Signal, kill_process};

use crate::lab::{ENDLESS, LOCKSTEP, Lab, Running, children, train};

fn start(lab: &Lab, starter: &str, flags: &str) -> Running {
    let mut words = starter.split(' ');
    lab.spawn(
        Command::new(words.next().unwrap()).args(words).arg(LOCKSTEP).args(train("run", flags).split_whitespace()),
    )
}

#[test]
#[ignore = "run tests/cluster/run"]
fn mpirun_and_srun_each_carry_the_collective() {
    let lab = Lab::new();
    let first = start(&lab, "mpirun -n 8", &format!("{ENDLESS} --stop-at 6")).finish().exited(0);
    first.says_once(&["8 CPU ranks", "an all-gather over MPI", "stopped at step 6"]);
    let second = start(&lab, "srun --mpi=pmix -N2 --ntasks-per-node=3", &format!("{ENDLESS} --stop-at 12"));
    second.finish().exited(0).says_once(&["6 CPU ranks on 2 nodes", "an all-gather over MPI", "resuming from step 6"]);
    lab.assert_undisturbed("run", "");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn under_mpirun_a_signal_saves_and_a_killed_rank_is_restarted() {
    let lab = Lab::new();
    let mut job = start(&lab, "mpirun -n 8", ENDLESS);
    job.wait_for("saved step");
    job.signal(Signal::USR1);
    job.finish().exited(75);
    assert_eq!(lab.status("run")["step"], lab.status("run")["checkpoint_step"]);

    let flags = format!("{ENDLESS} --stop-at {}", lab.status("run")["step"].as_u64().unwrap() + 40);
    let mut job = start(&lab, "mpirun --mca orte_allowed_exit_without_sync 1 -n 8", &flags);
    job.wait_for("saved step");
    let mut ranks = children(job.id()).into_iter().flat_map(|(supervisor, _)| children(supervisor));
    kill_process(ranks.find(|(_, arguments)| arguments[2] == "5").unwrap().0, Signal::KILL).unwrap();
    job.wait_for_all(&["rank 5 on", "SIGKILL", "resuming", "saved step"]);
    job.finish().exited(0);
    lab.assert_undisturbed("run", "");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn under_mpirun_bad_input_is_told_once() {
    let lab = Lab::new();
    start(&lab, "mpirun -n 8", "--set optimiser.lr=1").finish().exited(2).says_once(&["unknown key"]);
}
