//! `lockstep submit slurm` on four nodes of eight GPUs that are only claimed.

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::lab::{ENDLESS, IN_MEMORY, LOCKSTEP, Lab, UNSAVED, in_order, train};
use crate::{AWKWARD, assert_swept, poll, s3, sweep_flags, synth, testbed, upload_recording};

const ENDED: [&str; 6] = ["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"];

/// It is cancelled when this is dropped.
struct Job<'a> {
    lab: &'a Lab,
    id: String,
    /// What the log must have shown so far, in order.
    story: Vec<&'static str>,
}

impl<'a> Job<'a> {
    fn submit(lab: &'a Lab, flags: &str) -> Self {
        Job::of(lab, Command::new(LOCKSTEP).args(["submit", "slurm", "quick.toml"]).args(flags.split_whitespace()))
    }

    fn of(lab: &'a Lab, command: &mut Command) -> Self {
        Job { lab, id: lab.spawn(command).finish().exited(0).stdout.trim().into(), story: Vec::new() }
    }

    fn log(&self) -> String {
        self.lab.read(&format!("lockstep-{}.log", self.id))
    }

    fn field(&self, key: &str) -> String {
        let shown = self.lab.call(&format!("scontrol show job {}", self.id));
        shown.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('=')).unwrap().into()
    }

    /// Slurm holds a requeued job back for two minutes. Within a second, its nodes would still refuse it.
    fn hurry(&self) {
        if self.field("Reason") == "BeginTime" {
            std::thread::sleep(std::time::Duration::from_secs(2));
            self.lab.call(&format!("scontrol update jobid={} starttime=now", self.id));
        }
    }

    #[track_caller]
    fn then(&mut self, texts: &[&'static str]) {
        self.story.extend(texts);
        poll(&texts.join(", then "), || {
            self.hurry();
            let state = self.field("JobState");
            assert!(!ENDED.contains(&&*state) || in_order(&self.log(), &self.story), "{state} without {texts:?}");
            in_order(&self.log(), &self.story)
        });
    }

    #[track_caller]
    fn ends(&self, state: &str, restarts: usize) {
        poll("the job's end", || {
            self.hurry();
            ENDED.contains(&&*self.field("JobState"))
        });
        assert_eq!((self.field("JobState"), self.field("Restarts")), (state.into(), restarts.to_string()));
    }

    /// Those that run this command of lockstep's.
    fn processes_on(&self, node: &str, command: &str) -> Vec<Pid> {
        let listing = self.lab.call(&format!("env SLURMD_NODENAME={node} scontrol listpids {} {node}", self.id));
        let pids = listing.lines().filter_map(|line| Pid::from_raw(line.split(' ').next()?.parse().ok()?));
        let runs_it = |pid: &Pid| {
            let line = std::fs::read_to_string(format!("/proc/{}/cmdline", pid.as_raw_nonzero()));
            line.is_ok_and(|line| line.split('\0').nth(1) == Some(command))
        };
        pids.filter(runs_it).collect()
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        println!("{}", self.log());
        Command::new("scancel").args(["--quiet", &self.id]).status().ok();
    }
}

/// Puts a node back into service when it is dropped, if it has not come back by itself.
struct Repair(&'static str);

impl Drop for Repair {
    fn drop(&mut self) {
        Command::new("scontrol").args(["update", &format!("nodename={}", self.0), "state=resume"]).output().ok();
    }
}

#[test]
#[ignore = "run tests/cluster/run"]
fn thirty_two_ranks_that_need_all_nodes_survive_a_time_limit_a_requeue_and_dead_nodes_and_finish_on_two_nodes() {
    let (lab, run, batch) = (Lab::new(), s3("run"), "--set batch.global=32");
    let flags = format!("--data {} --run {run} {ENDLESS} {batch}", synth(&lab));
    let mut job = Job::submit(&lab, &format!("{flags} --time 1 --nodes 4:4"));
    job.then(&["32 CPU ranks on 4 nodes", "an all-gather", "saving and stopping", "stopped at step", "requeueing job"]);
    lab.call(&format!("scontrol update jobid={} timelimit=30", job.id));
    job.then(&["resuming", "saved step"]);

    lab.call(&format!("scontrol requeue {}", job.id));
    job.then(&["resuming", "saved step"]);
    lab.call("scontrol update nodename=n4 state=down reason=test");
    job.then(&["NODE FAILURE"]);
    drop(Repair("n4"));
    job.then(&["resuming", "saved step"]);
    job.processes_on("n3", "train").into_iter().for_each(|supervisor| kill_process(supervisor, Signal::KILL).unwrap());
    job.then(&["the supervisor of ranks 16 to 23 on n3 is gone", "requeueing job", "resuming", "saved step"]);
    lab.call(&format!("scancel {}", job.id));
    job.ends("CANCELLED", 4);

    let last = lab.status(&run)["step"].as_u64().unwrap() + 5;
    let mut job = Job::submit(&lab, &format!("{flags} --nodes 2 --stop-at {last}"));
    job.then(&["16 CPU ranks on 2 nodes", "resuming"]);
    job.ends("COMPLETED", 0);
    lab.assert_undisturbed(&run, batch);
}

#[test]
#[ignore = "run tests/cluster/run"]
fn a_job_of_four_nodes_outlives_a_failed_node_and_its_leader_and_the_next_takes_what_is_left() {
    let (lab, run) = (Lab::new(), s3("run"));
    let flags = format!("--data data --run {run} {ENDLESS} {UNSAVED} --ranks 1");
    let mut job = Job::submit(&lab, &flags);
    job.then(&["4 CPU ranks on 4 nodes"]);
    lab.next_snapshot(&run);
    let _repair = Repair("n3");
    lab.call("scontrol update nodename=n3 state=down reason=test");
    // Slurm kills the rank and its supervisor in either order, and the first death is the one that is told.
    job.then(&["on n3 ", "restarting all ranks", "going on with 3 of 4 nodes: n1, n2, n4", IN_MEMORY]);
    lab.next_snapshot(&run);
    kill_process(job.processes_on("n1", "train")[0], Signal::KILL).unwrap();
    job.then(&["leads the job from now on", "going on with 2 of 4 nodes: n2, n4", IN_MEMORY, "samples/s"]);
    lab.call(&format!("scontrol requeue {}", job.id));
    job.then(&["stopped at step", "4 CPU ranks on 4 nodes", "samples/s"]);
    lab.call(&format!("scancel {}", job.id));
    job.ends("CANCELLED", 1);
    job.then(&["stopped at step"]);

    // This one reaches its end without its leader, and srun's exit code is not the job's.
    lab.spawn(Command::new("scontrol").args(["update", "nodename=n3", "state=drain", "reason=test"])).finish();
    poll("the nodes", || lab.call("sinfo -h -p gpu -o %D%T").contains("3idle"));
    let last = lab.status(&run)["step"].as_u64().unwrap() + 300;
    let mut job = Job::submit(&lab, &format!("{flags} --nodes 2:4 --stop-at {last}"));
    job.then(&["3 CPU ranks on 3 nodes"]);
    kill_process(job.processes_on("n1", "train")[0], Signal::KILL).unwrap();
    job.then(&["going on with 2 of 3 nodes", "stopped at step"]);
    job.ends("COMPLETED", 0);
    lab.assert_undisturbed(&run, "");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn preemption_requeues_a_snapshot_and_scancel_saves_and_stays_cancelled() {
    let lab = Lab::new();
    std::fs::copy(LOCKSTEP, lab.path("program")).unwrap();
    let line =
        format!("submit slurm quick.toml --data data --run run {ENDLESS} --nodes 4 --ranks 1 --set checkpoint.every=0");
    let mut job = Job::of(&lab, Command::new(lab.path("program")).args(line.split_whitespace()));
    job.then(&["samples/s"]);
    let config = lab.read("quick.toml");
    ["program", "quick.toml"].into_iter().for_each(|name| lab.write(name, "rebuilt"));

    lab.call("srun -p urgent -w n2 --gpus-per-node=8 true");
    job.then(&["saved step", "stopped at step", "resuming", "samples/s"]);
    lab.call(&format!("scancel {}", job.id));
    job.ends("CANCELLED", 1);
    job.then(&["saved step", "stopped at step"]);
    lab.write("quick.toml", config);
    assert_eq!(lab.status("run")["step"], lab.status("run")["checkpoint_step"]);
    lab.assert_undisturbed("run", "");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn two_jobs_share_nodes_and_awkward_names_stay_text() {
    let lab = Lab::new();
    let jobs = [AWKWARD, "run"].map(|run| {
        let line = "submit slurm quick.toml --data data --nodes 4 --gpus-per-node 2 --run";
        Job::of(&lab, Command::new(LOCKSTEP).args(line.split(' ')).arg(run).env("MASTER_PORT", "29500"))
    });
    jobs.iter().for_each(|job| job.ends("COMPLETED", 0));
    std::fs::rename(lab.path(AWKWARD), lab.path("awkward")).unwrap();
    lab.assert_same("awkward", "run");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn bad_input_is_never_queued_and_never_requeued() {
    let lab = Lab::new();
    lab.run("submit slurm quick.toml --data nowhere --run run --nodes 1").failed(2, &["no dataset"]);
    lab.run("submit slurm quick.toml --data data --run run --nodes 1 --partition none")
        .failed(2, &["sbatch", "partition"]);
    assert!(lab.names("lockstep-jobs").is_empty());

    // A path may not hold a line break, which must reach the program as text for it to say so.
    let line = "submit slurm quick.toml --data data --nodes 4 --gpus-per-node 1 --dry-run --run";
    let script =
        lab.spawn(Command::new(LOCKSTEP).args(line.split(' ')).arg("a\r\ntouch injected\n")).finish().exited(0);
    lab.write("job.sh", script.stdout);
    let job = Job::of(&lab, Command::new("sbatch").args(["--parsable", "job.sh"]));
    job.ends("FAILED", 0);
    assert_eq!((job.field("ExitCode"), job.log().matches("error: cannot use the folder").count()), ("2:0".into(), 1));
    assert!(job.log().contains("/a\r\ntouch injected\n") && !lab.path("injected").exists());
}

#[test]
#[ignore = "run tests/cluster/run"]
fn a_job_that_starts_in_an_outage_waits_and_one_that_saves_is_requeued_however_often_its_leader_dies() {
    let (lab, run) = (Lab::new(), s3("run"));
    let mut job =
        Job::submit(&lab, &format!("--data data --run {run} {ENDLESS} --nodes 2:2 --ranks 1 --sbatch=--hold"));
    testbed(&lab, "minio.sh", &["stop"]);
    lab.call(&format!("scontrol release {}", job.id));
    job.then(&["trying again"]);
    testbed(&lab, "minio.sh", &["start"]);
    for _ in 0..3 {
        job.then(&["samples/s", "saved step"]);
        kill_process(job.processes_on(&job.field("BatchHost"), "train")[0], Signal::KILL).unwrap();
        job.then(&["requeueing job"]);
    }
    job.then(&["resuming", "saved step"]);
    lab.call(&format!("scancel {}", job.id));
    job.ends("CANCELLED", 3);
    lab.assert_undisturbed(&run, "");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn a_node_that_keeps_failing_is_left_out_of_the_next_allocation() {
    let lab = Lab::new();
    let flags = "--nodes 2:2 --gpus-per-node 1 --set checkpoint.every=0 --set recovery.max_restarts=2 \
                 --set recovery.snapshots=false";
    let mut job = Job::submit(&lab, &format!("--data data --run run {ENDLESS} {flags}"));
    for news in ["restarting", "restarting", "gave up after 2 restarts"] {
        job.then(&["samples/s"]);
        kill_process(job.processes_on("n2", "rank")[0], Signal::KILL).unwrap();
        job.then(&["rank 1 on n2 ended", news]);
    }
    job.then(&["requeueing job", "without n2", "samples/s"]);
    assert_eq!(job.field("ExcNodeList"), "n2");
    assert!(!lab.call(&format!("scontrol show hostnames {}", job.field("NodeList"))).contains("n2"));
    lab.call(&format!("scancel {}", job.id));
    job.ends("CANCELLED", 1);
    lab.assert_undisturbed("run", "");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn an_array_imports_from_and_into_a_bucket_as_one_process_does() {
    let (lab, data) = (Lab::empty(), s3("data"));
    let (source, fingerprint) = upload_recording(&lab, "libsvtav1");
    let task = format!("{LOCKSTEP} data import {source} --out {data} --parts 3");
    lab.spawn(Command::new("sbatch").args(["--wait", "--array=0-2", "--wrap", &task])).finish().exited(0);
    assert_eq!(lab.json(&format!("data inspect {data}"))["fingerprint"], fingerprint);
    lab.ok(&format!("data verify {data}"));
}

#[test]
#[ignore = "run tests/cluster/run"]
fn flags_win_over_our_lines_and_over_the_sites_variables() {
    let lab = Lab::new();
    let submit = |flags: &str, variables: &[(&str, &str)]| {
        let line = format!("submit slurm quick.toml --data data --nodes 2 {flags}");
        Job::of(&lab, Command::new(LOCKSTEP).args(line.split(' ')).envs(variables.iter().copied()))
    };
    let mut job = submit("--run typed --sbatch=--gres=gpu:h100:2 --sbatch=--cpus-per-gpu=3", &[]);
    job.then(&["4 CPU ranks on 2 nodes"]);
    job.ends("COMPLETED", 0);
    assert_eq!([job.field("TresPerNode"), job.field("NumCPUs")], ["gres:gpu:h100:2", "12"]);
    let asked: f64 = job.field("MinMemoryNode").strip_suffix('M').unwrap().parse().unwrap();
    let last_step: Value = serde_json::from_str(lab.ok("metrics typed").stdout.lines().last().unwrap()).unwrap();
    assert!(asked > 2.0 * last_step["perf/peak_memory_mib"].as_f64().unwrap());

    let of_the_site = [
        ("SBATCH_PARTITION", "urgent"),
        ("SBATCH_TIMELIMIT", "7"),
        ("SBATCH_GRES", "gpu:h100:3"),
        ("SBATCH_CPUS_PER_GPU", "9"),
        ("SBATCH_OUTPUT", "elsewhere"),
        ("SBATCH_EXPORT", "NONE"),
        ("SBATCH_NO_REQUEUE", "1"),
    ];
    let of_an_outer_job = [("SLURM_JOB_ID", "99999"), ("SLURM_MEM_PER_CPU", "1024"), ("SLURM_GPUS_PER_NODE", "8")];
    let mut job =
        submit("--run plain --gpus-per-node 1 --partition gpu", &[&of_the_site[..], &of_an_outer_job].concat());
    job.then(&["2 CPU ranks on 2 nodes"]);
    job.ends("COMPLETED", 0);
    let fields = ["Partition", "TimeLimit", "TresPerNode", "Requeue"].map(|key| job.field(key));
    assert_eq!(fields, ["gpu", "00:07:00", "gres:gpu:1", "1"]);
}

#[test]
#[ignore = "run tests/cluster/run"]
fn a_shell_in_an_allocation_trains_alone_and_srun_from_it_on_all_tasks() {
    let lab = Lab::new();
    let train = |run: &str| format!("{LOCKSTEP} {} --steps 2 2>>{run}.log", train(run, "--ranks 1"));
    lab.write("wrapper.sh", format!("{}\nexit\n", train("wrapped")));
    lab.write("batch.sh", format!("#!/bin/bash\n{}\nexit\n", train("batch")));
    let typed = [
        train("typed"),
        format!("{} </dev/null", train("detached")),
        format!("srun --overlap -n2 {}", train("nested")),
        "sbatch --wait -n2 batch.sh".into(),
    ];
    // As at a prompt, only the task with the terminal gets commands.
    lab.write("typed.sh", format!("if [ -t 0 ]; then {}; fi", typed.join(" && ")));
    let spelled_out = format!("srun -n2 --pty bash -c '{}; exit'", train("spelled"));
    for line in ["srun -n2 --pty bash -c '. ./typed.sh'", "srun -n2 --pty bash wrapper.sh", &spelled_out] {
        lab.spawn(Command::new("script").args(["-qec", line, "/dev/null"])).finish().exited(0);
    }
    let ranks =
        ["typed", "detached", "batch", "nested", "wrapped", "spelled"].map(|run| lab.status(run)["ranks"].clone());
    assert_eq!(ranks, [1, 1, 1, 2, 2, 2]);
    assert!(lab.read("typed.log").contains("training alone"));
}

#[test]
#[ignore = "run tests/cluster/run"]
fn a_sweep_starts_only_the_runs_that_are_neither_finished_nor_alive() {
    let lab = Lab::new();
    let submit = |flags: &str| {
        let line = format!("submit slurm quick.toml --data data --run grid --nodes 1 --gpus-per-node 1 {flags}");
        let mut command = Command::new(LOCKSTEP);
        lab.spawn(command.args(line.split_whitespace()).args(sweep_flags()).env("SQUEUE_STATES", "RUNNING")).finish()
    };
    let start = |flags: &str| {
        let printed = submit(flags).exited(0).stdout;
        let job = |line: &str| Job { lab: &lab, id: line.split(' ').next().unwrap().into(), story: Vec::new() };
        Vec::from_iter(printed.lines().map(job))
    };
    let held = start("--steps 4 --sbatch=--hold");
    assert_eq!((held.len(), start("--steps 4").len()), (4, 0));
    assert!(lab.ok("status grid").stdout.contains("4 not started"));

    lab.call(&format!("scancel {}", held[3].id));
    lab.call(&format!("scontrol release {},{}", held[0].id, held[1].id));
    held[..2].iter().for_each(|job| job.ends("COMPLETED", 0));
    let again = start("--steps 4");
    assert_eq!(again.iter().map(|job| job.field("JobName")).collect::<Vec<_>>(), [held[3].field("JobName")]);
    lab.call(&format!("scontrol release {}", held[2].id));
    [&held[2], &again[0]].into_iter().for_each(|job| job.ends("COMPLETED", 0));
    assert_eq!(start("--steps 4").len(), 0);
    assert_swept(&lab, "grid");

    submit("--steps 4 --set optimizer.lr=0.5").failed(2, &["in the run seed=0", "optimizer.lr was"]);
    submit("--steps 4 --sweep optimizer.lr=0.5").failed(2, &["is a sweep over", "choose another --run"]);
}
